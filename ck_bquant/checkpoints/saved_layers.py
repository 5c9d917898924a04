"""Takes the quantized layers out of a state dict, as the linear layers that a checkpoint has in their place."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from ck_bquant.checkpoints import grids
from ck_bquant.checkpoints.names import stored_projections
from ck_bquant.checkpoints.separate_experts import SeparateExperts, projections_of
from ck_bquant.checkpoints.writer import check_writable
from ck_bquant.nn import QuantEmbedding, QuantExperts, QuantLinear
from ck_bquant.nn.dense_embeddings import ScaledEmbedding
from ck_bquant.nn.holder import WeightHolder
from ck_bquant.nn.routed_experts import RoutedExperts, activation_of
from ck_bquant.nn.state import KEYS, from_state, required_keys
from ck_bquant.plan.experts import INPUT_SCALES
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor

State = dict[str, torch.Tensor]
_SAVABLE = (QuantLinear, QuantEmbedding, ScaledEmbedding, QuantExperts, RoutedExperts, SeparateExperts)


class SavedLinear(NamedTuple):
    name: str
    weight: QuantTensor | torch.Tensor
    bias: torch.Tensor | None
    a_quant: Scheme | None = None
    input_scale: torch.Tensor | None = None


def quantized_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost ones, under each of their names."""
    if isinstance(module, WeightHolder | SeparateExperts):
        if type(module) not in _SAVABLE:
            raise ValueError(f"{name} is a {type(module).__name__}; expected layers that are not sharded")
        yield name, module
        return
    for child_name, child in module._modules.items():
        if child is not None:
            yield from quantized_modules(child, f"{name}.{child_name}" if name else child_name)


def take_linears(state: State, name: str, module: nn.Module, transforms: list[Any]) -> Iterator[SavedLinear]:
    """Values come from `state`, which loses them; `module` only says how they are used. It may lack a layer."""
    if isinstance(module, QuantExperts):
        yield from _take_experts(state, name, module, stored_projections(name, transforms))
    elif isinstance(module, SeparateExperts):
        names = stored_projections(name, transforms)
        for index, expert in enumerate(module):
            for projection, layer in expert.named_children():
                for taken in _take_linear(state, f"{name}.{index}.{projection}", layer):
                    yield taken._replace(name=f"{name}.{index}.{names[projection]}")
    else:
        yield from _take_linear(state, name, module)


def check_all_taken(state: State) -> None:
    for key in state:
        if key.endswith("codes") and f"{key.removesuffix('codes')}format" in state:
            raise ValueError(f"state_dict has {key}; expected quantized weights only where the model has them")


def _take_linear(state: State, name: str, module: nn.Module) -> Iterator[SavedLinear]:
    if isinstance(module, QuantLinear) and (weight := _take_weight(state, f"{name}.", module.qweight)) is not None:
        check_writable(name, weight, module.a_quant, state.get(f"{name}.input_order", module.input_order))
        input_scale = _take_input_scale(state, name, module, "input_scale")
        yield SavedLinear(name, weight, state.pop(f"{name}.bias", None), module.a_quant, input_scale)
    elif isinstance(module, QuantEmbedding) and (weight := _take_weight(state, f"{name}.", module.qweight)) is not None:
        check_writable(name, weight, None, None)
        yield SavedLinear(name, weight, None)
    elif f"{name}.weight" in state:
        yield SavedLinear(name, state.pop(f"{name}.weight"), state.pop(f"{name}.bias", None))


def _take_experts(state: State, name: str, module: QuantExperts, names: dict[str, str]) -> Iterator[SavedLinear]:
    """The format has no stacks."""
    gate_up = _take_weight(state, f"{name}.gate_up_", module.gate_up)
    down = _take_weight(state, f"{name}.down_", module.down)
    if gate_up is None and down is None:
        return
    if gate_up is None or down is None:
        raise ValueError(f"state_dict has only one of the two weights of {name}; expected both or neither")
    for stack in (gate_up, down):
        check_writable(name, stack, module.a_quant, None)
    gate_up_bias, down_bias = (state.pop(f"{name}.{key}", None) for key in ("gate_up_bias", "down_bias"))
    gate_up_scales, down_scales = (_take_input_scale(state, name, module, key) for key in INPUT_SCALES)
    if module.expert_map is not None:
        raise ValueError(f"{name} has an expert_map; expected all of a layer's experts, in the order of their ids")
    if gate_up_scales is not None and down_scales is not None:
        gate_up_scales, down_scales = (each.expand(down.shape[0]).clone() for each in (gate_up_scales, down_scales))
    activation = activation_of(module)
    interleaved = activation.gate == "interleaved"
    for index in range(down.shape[0]):
        firsts: Sequence[QuantTensor] = [gate_up[index]]
        biases: Sequence[torch.Tensor | None] = [_row(gate_up_bias, index)]
        if activation.is_gated:
            firsts = grids.halves(firsts[0], interleaved)
            biases = [None, None] if biases[0] is None else grids.row_halves(biases[0], interleaved)
        layers = [(weight, bias, gate_up_scales) for weight, bias in zip(firsts, biases, strict=True)]
        layers.append((down[index], _row(down_bias, index), down_scales))
        for projection, (weight, bias, scales) in zip(projections_of(activation.is_gated), layers, strict=True):
            if weight.outer_scales is not None:
                check_writable(f"{name}.{index}.{names[projection]}", weight, None, None)
            yield SavedLinear(f"{name}.{index}.{names[projection]}", weight, bias, module.a_quant, _row(scales, index))


def _row(stack: torch.Tensor | None, index: int) -> torch.Tensor | None:
    return None if stack is None else stack[index]


def _take_input_scale(state: State, name: str, module: nn.Module, key: str) -> torch.Tensor | None:
    scale = state.pop(f"{name}.{key}", None)
    if (scale is None) != (getattr(module, key, None) is None):
        raise ValueError(f"only one of the model and state_dict has {name}.{key}; expected both or neither")
    return scale


def _take_weight(state: State, start: str, like: QuantTensor) -> QuantTensor | None:
    parts = {key: state.pop(start + key) for key in KEYS if start + key in state}
    if not parts:
        return None
    if missing := [start + key for key in required_keys(like.parts()) if key not in parts]:
        raise ValueError(f"state_dict lacks {', '.join(missing)}; expected all of a weight or none")
    try:
        return from_state(parts, like)
    except (TypeError, ValueError) as error:
        raise ValueError(f"cannot save {start}codes: {error}") from error
