"""Forward-mode tangents are refused, since a dropped one would read as a derivative of zero."""

import pytest
import torch
from torch.autograd import forward_ad

import ck_bquant as ck
from ck_bquant.nn import QuantLinear


def linear(x):
    return ck.linear(x, ck.quantize(torch.ones(32, 128), "int4_g32"))


def layer(x):
    model = torch.nn.Sequential(torch.nn.Linear(128, 32)).bfloat16()
    ck.quantize_model(model, "int4_g32")
    assert isinstance(model[0], QuantLinear)
    return model(x)


def experts(x):
    gate_up, down = (ck.quantize(torch.ones(shape), "int4_g32") for shape in ((2, 64, 128), (2, 128, 32)))
    return ck.moe(x, gate_up, down, torch.zeros(4, 1, dtype=torch.int32), torch.ones(4, 1))


@pytest.mark.parametrize("call", [linear, layer, experts])
def test_only_inputs_with_a_tangent_are_refused(call):
    x = torch.ones(4, 128, dtype=torch.bfloat16)
    with forward_ad.dual_level():
        assert call(x).isfinite().all()
        with pytest.raises(NotImplementedError, match="forward-mode"):
            call(forward_ad.make_dual(x, x))
