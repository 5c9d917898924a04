"""Operands that are restated before a back end sees them: plain FP8 tensors, a stack as A, and a dense B."""

import pytest
import torch

import ck_bquant as ck

K, N = 64, 24


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def values_of(operand):
    return operand.dequantize(torch.float64) if isinstance(operand, ck.QuantTensor) else operand.double()


def fp8(*shape):
    return randn(*shape).to(torch.float8_e4m3fn)


BATCHES = {
    "fp8 vector": lambda: fp8(K),
    "fp8 with two batch axes": lambda: fp8(2, 5, K),
    "fp8 with three batch axes": lambda: fp8(2, 3, 5, K),
    "stack": lambda: ck.quantize(randn(2, 5, K), "mxfp8"),
    "stack with a scale for each matrix": lambda: ck.quantize(randn(2, 5, K), "fp8_tensor"),
    "stack with short blocks": lambda: ck.quantize(randn(2, 5, K), "fp8_block"),
    "preshuffled stack": lambda: ck.quantize(randn(2, 5, K), "int4_g32").preshuffle(),
    "empty stack": lambda: ck.quantize(randn(0, 5, K), "fp8_tensor"),
}
WEIGHTS = {
    "dense": lambda: randn(K, N, seed=1).bfloat16(),
    "fp8": lambda: fp8(K, N),
    "quantized": lambda: ck.quantize(randn(N, K, seed=1), "int4_g32").T,
}
every_batch = pytest.mark.parametrize("batch", BATCHES)
every_weight = pytest.mark.parametrize("weight", WEIGHTS)


@every_batch
@every_weight
def test_any_batch_meets_any_weight_with_the_config_that_explain_names(batch, weight):
    a, b, bias = BATCHES[batch](), WEIGHTS[weight](), randn(N)
    out = torch.empty(*a.shape[:-1], N)
    config = ck.explain(a, b, bias=bias, out=out).config
    assert ck.gemm(a, b, bias=bias, out=out, config=config) is out
    torch.testing.assert_close(out.double(), values_of(a) @ values_of(b) + bias, rtol=1e-3, atol=1e-3)
    assert ck.gemm(a, b).dtype == torch.bfloat16


@pytest.mark.parametrize("call", [ck.gemm, ck.explain])
@pytest.mark.parametrize("batch", ["fp8 with two batch axes", "stack with short blocks"])
@every_weight
def test_bad_options_are_named(call, batch, weight):
    a, b = BATCHES[batch](), WEIGHTS[weight]()
    for message, options in {
        "out has strides": {"out": torch.empty(1).expand(2, 5, N)},
        r"out has shape \(10, 24\)": {"out": torch.empty(10, N)},
        "out was given with out_quant": {"out": torch.empty(2, 5, N), "out_quant": "mxfp8"},
        "a_quant is 'mxfp8'; expected None": {"a_quant": "mxfp8"},
        "bias has shape": {"bias": torch.empty(3)},
        "activation is 'tanh'": {"activation": "tanh"},
    }.items():
        with pytest.raises(ValueError, match=message):
            call(a, b, **options)


@pytest.mark.parametrize("call", [ck.gemm, ck.explain])
def test_bad_operands_are_named(call):
    with pytest.raises(TypeError, match="a is a NoneType"):
        call(None, randn(K, N), a_quant="mxfp8")
    for b in (randn(K), fp8(K)):
        with pytest.raises(ValueError, match="has shape"):
            call(fp8(5, K), b)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_quant_passes_gradients_through_a_dense_weight(backend):
    x, w, grad = randn(2, 5, K).requires_grad_(), randn(N, K, seed=1).requires_grad_(), randn(2, 5, N, seed=2)

    def layer(x, w):
        return ck.linear(x, w, a_quant="mxfp8")

    (torch.compile(layer, backend=backend, fullgraph=True) if backend else layer)(x, w).backward(grad)
    rounded = ck.quantize(x.detach(), "mxfp8").dequantize()
    torch.testing.assert_close(x.grad, grad @ w.detach(), rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(w.grad, grad.flatten(0, 1).T @ rounded.flatten(0, 1), rtol=1e-3, atol=1e-3)


def test_a_lazily_negated_view_is_refused_even_after_its_twin_has_run():
    z, b = torch.complex(randn(5, K), randn(5, K, seed=1)), WEIGHTS["quantized"]()
    ck.gemm(z.imag, b)
    with pytest.raises(ValueError, match="resolve_neg"):
        ck.gemm(z.conj().imag, b)
