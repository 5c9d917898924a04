"""What gemm, linear and explain promise around the product: dtypes, aliasing, gradients and errors."""

import numpy as np
import pytest
import torch
from cases import Case, Operands, build, to_float64
from routes import CPU, PLANNED, Route, on

import ck_bquant as ck

CASE = Case(shape=(6, 40, 160), bias="bf16")


@pytest.fixture
def operands(route):
    return build(CASE, route.device)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@on([CPU])
def test_the_result_has_the_dtype_of_a_unless_asked(route, dtype):
    operands = build(CASE.but(a=dtype, bias=None), route.device)
    assert ck.gemm(operands.a, operands.b).dtype == operands.a.dtype
    for out_dtype in (torch.bfloat16, torch.float16, torch.float32):
        out = ck.gemm(operands.a, operands.b, out_dtype=out_dtype)
        assert out.dtype == out_dtype
        operands.assert_product(out)


@on(PLANNED)
def test_linear_takes_the_transposed_weight(operands):
    operands.assert_product(ck.linear(operands.a, operands.b.T, operands.bias))


@on(PLANNED)
def test_the_explained_config_gives_the_same_bits(operands):
    a, b, bias = operands.a, operands.b, operands.bias
    config = ck.explain(a, b, bias=bias).config
    assert torch.equal(ck.gemm(a, b, bias=bias, config=config), ck.gemm(a, b, bias=bias))


def test_a_repeated_call_reads_the_new_tensors(route):
    for seed in range(2):
        operands = build(CASE, route.device, seed)
        operands.assert_product(route.gemm(operands.a, operands.b, bias=operands.bias))


def test_inputs_are_left_alone(route, operands):
    inputs = (operands.a, operands.b.data, operands.b.scales, operands.bias)
    before = [tensor.clone() for tensor in inputs]
    route.gemm(operands.a, operands.b, bias=operands.bias)
    assert all(map(torch.equal, inputs, before))


@pytest.mark.parametrize("alias", ["a", "bias", "scales", "codes"])
def test_out_may_be_an_input(route, alias):
    operands = build(Case(block=(32, 1), shape=(5, 160, 160), bias="bf16"), route.device)
    a, b, bias = operands.a, operands.b, operands.bias
    if alias == "bias":
        rows = bias.repeat(5, 1)
        bias, out = rows[0], rows
    else:
        out = {"a": a, "scales": b.scales, "codes": b.data.T.view(torch.bfloat16)[:, :5].T}[alias]
    expected = route.gemm(a, b, bias=bias)
    operands.assert_product(expected)
    assert torch.equal(route.gemm(a, b, bias=bias, out=out), expected)


@pytest.mark.parametrize(
    "case", [CASE.but(layout="RSR"), Case("e4m3", block=(128, 128), a="fp16", bias="fp32")], ids=str
)
@on(PLANNED)
def test_gradients(route, case):
    operands = build(case, route.device)
    a, bias = operands.a.unflatten(0, (2, -1)).requires_grad_(), operands.bias.requires_grad_()
    out = ck.gemm(a, operands.b, bias=bias)
    grad = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out)
    out.backward(grad)
    operands.assert_product(out.flatten(0, 1))
    Operands(grad, operands.b.T, None, operands.weights.T).assert_product(a.grad)
    np.testing.assert_allclose(to_float64(bias.grad), to_float64(grad).sum((0, 1)), rtol=4e-3, atol=1e-5)


@on(PLANNED)
def test_autograd_notices_a_write_to_out(operands):
    out = ck.gemm(operands.a, operands.b)
    loss = (torch.ones_like(out, requires_grad=True) * out).sum()
    ck.gemm(operands.a, operands.b, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on(PLANNED)
def test_the_gradient_of_a_sum_whose_strides_are_zero(operands):
    a = operands.a.requires_grad_()
    out = ck.gemm(a, operands.b)
    out.sum().backward()
    Operands(torch.ones_like(out), operands.b.T, None, operands.weights.T).assert_product(a.grad)


@on([CPU])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_kept_without_gradients(operands, mode):
    a = operands.a.requires_grad_()
    with mode():
        assert not ck.gemm(a, operands.b, out=a.new_empty(6, 40)).requires_grad


def zeros(*shape, dtype=torch.bfloat16, **options):
    return torch.zeros(shape, dtype=dtype, **options)


STACK = ck.QuantTensor(zeros(2, 160, 40, dtype=torch.uint8), zeros(2, 1, 1), element="int8", block=(-1, -1))

BAD_ARGUMENTS = [
    ({"a": [[1.0]]}, TypeError, "a is a list; expected a torch.Tensor"),
    ({"a": None}, TypeError, "a is a NoneType"),
    ({"a": zeros(6, 160, dtype=torch.float64)}, TypeError, "a's dtype is torch.float64; expected torch.bfloat16"),
    ({"a": zeros(6, 160).to_sparse()}, TypeError, "a is sparse"),
    ({"a": zeros(6, 159)}, ValueError, r"a has shape \(6, 159\); expected \[..., 160\]"),
    ({"a": zeros()}, ValueError, r"a has shape \(\)"),
    ({"a": zeros(6, 160, device="meta")}, ValueError, "a is on meta; expected cpu"),
    ({"a": zeros(1, 160).expand(2**31, 160)}, ValueError, "M, N and K are 2147483648"),
    ({"b": zeros(160, 40)}, TypeError, "b is a Tensor; expected a QuantTensor"),
    ({"b": STACK}, ValueError, r"b has shape \(2, 160, 40\); expected a matrix"),
    ({"bias": 1.0}, TypeError, "bias is a float"),
    ({"bias": zeros(39)}, ValueError, r"bias has shape \(39,\); expected \(40,\)"),
    ({"bias": zeros(40, dtype=torch.int32)}, TypeError, "bias's dtype is torch.int32"),
    ({"bias": zeros(40, device="meta")}, ValueError, "bias is on meta"),
    ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
    ({"out_dtype": "bf16"}, TypeError, "out_dtype is 'bf16'"),
    ({"out": zeros(40, 6)}, ValueError, r"out has shape \(40, 6\); expected \(6, 40\)"),
    ({"out": zeros(6, 40), "out_dtype": torch.float16}, TypeError, "out's dtype is torch.bfloat16; expected torch.f"),
    ({"out": zeros(1, 40).expand(6, 40)}, ValueError, "out has strides .* overlap"),
    ({"out": zeros(6, 40, device="meta")}, ValueError, "out is on meta"),
    ({"config": ["hopper"]}, TypeError, "config is a list"),
    ({"config": "fastest"}, ValueError, "config is 'fastest'; expected"),
]


@on([CPU, Route("sm_90a")])
@pytest.mark.parametrize("function", [ck.gemm, ck.explain])
@pytest.mark.parametrize(("arguments", "error", "message"), BAD_ARGUMENTS, ids=[row[2] for row in BAD_ARGUMENTS])
def test_bad_argument(operands, function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(**{"a": operands.a, "b": operands.b, **arguments})


@on([CPU])
def test_linear_names_its_weight(operands):
    with pytest.raises(TypeError, match="w is a Tensor; expected a QuantTensor"):
        ck.linear(operands.a, zeros(40, 160))


@on([CPU])
def test_out_is_refused_when_a_gradient_is_needed(operands):
    with pytest.raises(ValueError, match="out was given while a or bias requires grad"):
        ck.gemm(operands.a.requires_grad_(), operands.b, out=zeros(6, 40))


@on(PLANNED)
@pytest.mark.parametrize("m", [1, 2])
def test_a_transposed_weight_is_refused_at_every_m(operands, m):
    with pytest.raises(ValueError, match=rf"a has shape \({m}, 160\); expected \[..., 40\].*linear as \[N, K\]"):
        ck.linear(operands.a[:m], operands.b)


@on([Route("sm_90a")])
@pytest.mark.parametrize(
    ("config", "case", "need"),
    [
        ("vendor_n100", CASE, "a multiple of 256"),
        ("hopper", CASE.but(block=(48, 1)), "multiples of 32 along K"),
        ("hopper", CASE.but(storage="odd"), "start on 16 bytes"),
        ("decode", CASE.but(layout="RRR"), "contiguous along K"),
        ("decode", CASE.but(shape=(6, 40, 161)), "whole 16-byte chunks"),
    ],
)
def test_a_pipeline_refuses_what_it_cannot_take_before_it_writes(route, config, case, need):
    operands, out = build(case, route.device), zeros(6, 40)
    with pytest.raises(ValueError, match=f"config is '{config}'.*{need}"):
        ck.gemm(operands.a, operands.b, out=out, config=config)
    assert not out.any()
