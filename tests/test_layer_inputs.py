"""What QuantLinear does to its input: a_quant, a static scale, and GPTQ's order."""

import copy
import pickle

import pytest
import torch

import ck_bquant as ck
from ck_bquant.nn import QuantLinear

N, K = 48, 256


def weight(seed=0):
    return ck.quantize(torch.randn(N, K, generator=torch.Generator().manual_seed(seed)), "int4_g64")


def full_layer(seed=0):
    order = torch.randperm(K, generator=torch.Generator().manual_seed(seed))
    scale = torch.tensor([0.0123 * (seed + 1)])
    return QuantLinear(weight(seed), torch.randn(N), a_quant="fp8_tensor", input_scale=scale, input_order=order)


def test_a_quant_rounds_the_input():
    dense, x = torch.nn.Linear(K, N), torch.randn(2, 3, K)
    layer = QuantLinear.from_linear(dense, "int4_g64", a_quant="fp8_g128")
    expected = ck.quantize(x, "fp8_g128").dequantize() @ layer.qweight.dequantize().T + dense.bias
    torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("batch", [(), (0,), (5,), (2, 3, 2)])
def test_a_static_scale_and_an_order_apply_together(batch):
    layer, x = full_layer(), (4 * torch.randn(*batch, K)).requires_grad_()
    rounded = (x.detach() / 0.0123).clamp(-448, 448).to(torch.float8_e4m3fn).float() * 0.0123
    dense = torch.empty(N, K).index_copy_(1, layer.input_order.long(), weight().dequantize())
    out = layer(x)
    torch.testing.assert_close(out, rounded @ dense.T + layer.bias, atol=1e-3, rtol=1e-4)
    out.sum().backward()
    torch.testing.assert_close(x.grad, dense.sum(0).expand_as(x), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(torch.nn.functional.linear(x, layer.weight), x @ dense.T, atol=1e-3, rtol=1e-4)


def test_scale_and_order_survive_casts_copies_and_state_dicts():
    layer, x = full_layer(), torch.randn(3, K)
    loaded, emptied = full_layer(1), full_layer(2).to("meta").to_empty(device="cpu")
    for other in (loaded, emptied):
        other.load_state_dict(layer.state_dict())
    for other in (loaded, emptied, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(x), layer(x))
    assert torch.equal(loaded.half().input_scale, layer.input_scale)


def test_a_state_dict_with_a_bad_order_loads_nothing():
    layer, x, stored = full_layer(), torch.randn(3, K), full_layer(1).state_dict()
    before = layer(x)
    with pytest.raises(RuntimeError, match="permutation"):
        layer.load_state_dict({**stored, "input_order": stored["input_order"] + 1})
    del stored["input_order"]
    with pytest.raises(RuntimeError, match="only the layer has an input_order"):
        layer.load_state_dict(stored, strict=False)
    assert torch.equal(layer(x), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"a_quant": "fp7"}, "a_quant is 'fp7'"),
        ({"input_scale": torch.ones(1)}, "a_quant=None"),
        ({"a_quant": "fp8_tensor", "input_scale": torch.ones(2)}, "one value"),
        ({"a_quant": "fp8_tensor", "input_scale": torch.zeros(1)}, "positive"),
        ({"input_order": torch.zeros(K, dtype=torch.int32)}, "permutation"),
        ({"input_order": torch.arange(K - 1)}, "shape"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        QuantLinear(weight(), **options)


def test_an_order_does_not_hide_an_input_that_is_too_wide():
    with pytest.raises(ValueError, match="input has shape"):
        QuantLinear(weight(), input_order=torch.arange(K))(torch.ones(1, K + 1))


def test_an_input_scale_that_lost_its_scheme_is_named():
    layer = full_layer()
    layer.a_quant = None
    with pytest.raises(ValueError, match="input_scale"):
        layer(torch.ones(1, K))
