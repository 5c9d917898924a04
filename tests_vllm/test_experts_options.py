"""Clamps, which only models that are too large for these tests have, against vLLM's own formula."""

from types import SimpleNamespace

import pytest
import torch


def layer_with(activation, **constants):
    given = {f"swiglu_{name}": constants.get(name) for name in ("limit", "alpha", "beta")}
    config = SimpleNamespace(activation=SimpleNamespace(value=activation), **given)
    return SimpleNamespace(moe_config=config, **dict.fromkeys(given))


@pytest.mark.parametrize(
    ("activation", "constants"),
    [("silu", {"limit": 3.0}), ("swigluoai_uninterleave", {"limit": 2.0, "alpha": 1.5, "beta": 0.5})],
)
def test_a_clamped_activation_has_vllms_values(activation, constants):
    from vllm.model_executor.layers.activation import SiluAndMulWithClamp

    from ck_bquant.integrations.vllm.experts_options import layout_of

    sums = 4 * torch.randn(9, 32, generator=torch.Generator().manual_seed(0))
    vllms = SimpleNamespace(**{"swiglu_limit": constants["limit"], "alpha": 1.0, "beta": 0.0, **constants})
    found = layout_of(layer_with(activation, **constants)).activation.function(sums)
    torch.testing.assert_close(found, SiluAndMulWithClamp.forward_native(vllms, sums))


def test_an_activation_that_we_lack_is_refused_by_name():
    from ck_bquant.integrations.vllm.experts_options import refuse_options

    with pytest.raises(ValueError, match=r"the activation swiglustep, for mlp\.experts, is not supported"):
        refuse_options(layer_with("swiglustep"), "mlp.experts")
