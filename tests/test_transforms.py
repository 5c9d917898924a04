"""torch.func and forward-mode autograd. What would drop a derivative, and so read as zero, is refused."""

import pytest
import torch
from torch.autograd import forward_ad

import ck_bquant as ck
from ck_bquant.nn import QuantLinear

K = 128


def weight(*shape):
    return ck.quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), "int4_g32")


def linear():
    w = weight(32, K)
    return lambda x: ck.linear(x, w)


def layer():
    return QuantLinear(weight(32, K), torch.nn.Parameter(torch.ones(32)), a_quant="fp8_tensor")


def static_layer():
    return QuantLinear(weight(32, K), a_quant="fp8_tensor", input_scale=torch.tensor(0.1))


def experts():
    stacks = weight(2, 64, K), weight(2, K, 32)
    return lambda x: ck.moe(x, *stacks, torch.zeros(4, 1, dtype=torch.int32), torch.ones(4, 1))


def quantizers():
    def call(x):
        normed = ck.rms_norm_quantize(x, torch.ones(K), "mxfp8", eps=1e-5)
        results = (normed, *ck.quantize_both(x, "int4_g32_zp"))
        return sum(each.dequantize() for each in results) + ck.cast(x, "e4m3").float()

    return call


products = pytest.mark.parametrize("make", [linear, layer, static_layer, experts])
operators = pytest.mark.parametrize("make", [linear, layer, static_layer, experts, quantizers])


@products
def test_only_inputs_with_a_tangent_are_refused(make):
    call, x = make(), torch.ones(4, K, dtype=torch.bfloat16)
    with forward_ad.dual_level():
        assert call(x).isfinite().all()
        with pytest.raises(NotImplementedError, match="forward-mode"):
            call(forward_ad.make_dual(x, x))


@operators
def test_vmap_gives_what_a_loop_gives(make):
    call, x = make(), torch.randn(4, 3, K)
    assert torch.equal(torch.func.vmap(call, in_dims=1)(x), torch.stack([call(each) for each in x.unbind(1)]))


@products
def test_autograd_passes_through_vmap(make):
    call, x = make(), torch.randn(3, 4, K, requires_grad=True)
    (expected,) = torch.autograd.grad(sum(call(each).sum() for each in x), x)
    torch.testing.assert_close(torch.autograd.grad(torch.func.vmap(call)(x).sum(), x)[0], expected)


@operators
def test_functionalize_changes_nothing(make):
    call, x = make(), torch.randn(4, K)
    assert torch.equal(torch.func.functionalize(call)(x), call(x))


@products
@pytest.mark.parametrize(
    "transform",
    [
        lambda call, x: torch.func.grad(lambda x: call(x).sum())(x),
        lambda call, x: torch.func.grad(lambda x: torch.func.vmap(call)(x).sum())(x[None]),
        lambda call, x: torch.func.jvp(call, (x,), (x,)),
    ],
    ids=["grad", "grad of vmap", "jvp"],
)
def test_derivatives_are_refused_and_leave_the_layer_usable(make, transform):
    call, x = make(), torch.randn(4, K)
    with pytest.raises(NotImplementedError, match=r"torch\.func"):
        transform(call, x)
    assert torch.equal(call(x), make()(x))


@products
def test_a_compiled_jvp_is_refused(make):
    call, x = make(), torch.randn(4, K)
    torch.compiler.reset()
    with pytest.raises(NotImplementedError, match=r"torch\.func|forward-mode"):
        torch.compile(lambda x: torch.func.jvp(call, (x,), (x,)), backend="aot_eager")(x)


def test_a_dequantized_weight_takes_derivatives():
    w, x = weight(32, K), torch.randn(K)
    assert torch.equal(torch.func.jacrev(lambda x: x @ w.T.dequantize())(x), w.dequantize())
    assert ck.linear(x, w).isfinite().all()
