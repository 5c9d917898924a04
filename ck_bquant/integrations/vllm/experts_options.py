"""What a model asks of its experts: their activation, and what we must refuse."""

from typing import Any

from ck_bquant.formats.activations import activation_named, name_with_constants
from ck_bquant.integrations.vllm.options import refuse
from ck_bquant.integrations.vllm.versions import NEWER_EXPERT_OPTIONS
from ck_bquant.nn.dense_experts import ExpertsLayout

_CONSTANTS = ("limit", "alpha", "beta")
# By vLLM's name, ours and the constants that vLLM's kernels use with it.
_ACTIVATIONS = {
    "silu": ("swiglu", ("limit",)),
    "swigluoai_uninterleave": ("swiglu", _CONSTANTS),
    "swigluoai": ("clamped_swiglu", _CONSTANTS),
    "gelu": ("geglu", ()),
    "gelu_tanh": ("geglu_tanh", ()),
}


def layout_of(layer: Any) -> ExpertsLayout:
    kind, _ = _ACTIVATIONS[layer.moe_config.activation.value]
    return ExpertsLayout(False, activation_named(name_with_constants(kind, **_constants_of(layer))), False)


def refuse_options(layer: Any, prefix: str) -> None:
    moe = layer.moe_config
    activation = moe.activation.value
    refuse(f"the activation {activation}, for {prefix},", activation not in _ACTIVATIONS)
    options = {
        **{
            f"swiglu_{name} with {activation}": name not in _ACTIVATIONS[activation][1] for name in _constants_of(layer)
        },
        "a fused shared expert": layer.expert_map_manager.num_fused_shared_experts,
        "--enable-eplb": moe.moe_parallel_config.enable_eplb,
        "--data-parallel-size": moe.dp_size > 1,
        "--prefill-context-parallel-size": moe.pcp_size > 1,
        **{name: getattr(moe, name, None) for name in NEWER_EXPERT_OPTIONS},
    }
    for option, is_set in options.items():
        refuse(f"{option}, for {prefix},", is_set)


def _constants_of(layer: Any) -> dict[str, float]:
    given = ((name, getattr(each, f"swiglu_{name}")) for name in _CONSTANTS for each in (layer.moe_config, layer))
    return {name: value for name, value in given if value is not None}
