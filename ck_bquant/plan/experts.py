"""A validated layer of experts, without its data, and the two GEMMs inside it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from ck_bquant.base.checks import check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.formats.activations import Activation, activation_named
from ck_bquant.formats.descriptions import Array, Quantized, Strided
from ck_bquant.plan.problem import Problem
from ck_bquant.plan.validation import MAX_EXTENT, optional_scheme
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor

ID_DTYPES = (torch.int32, torch.int64)
INPUT_SCALES = ("gate_up_input_scale", "down_input_scale")


@dataclass(frozen=True)
class Experts:
    """All that stays the same from one call of a layer to the next. The weights are [E, K, N], as GEMMs take them."""

    gate_up: Quantized
    down: Quantized
    gate_up_bias: Strided | None
    down_bias: Strided | None
    activation: Activation
    a_quant: Scheme | None
    """With input scales, it has a block or an outer scale for each row."""
    expert_map: Array | None
    input_scales: tuple[Array, Array] | None
    weights_on_input: bool

    @staticmethod
    def checked(
        gate_up_bias: torch.Tensor | None,
        down_bias: torch.Tensor | None,
        expert_map: torch.Tensor | None,
        gate_up_input_scale: torch.Tensor | None,
        down_input_scale: torch.Tensor | None,
        gate_up: Quantized,
        down: Quantized,
        activation: str,
        a_quant: Scheme | str | None,
        weights_on_input: bool,
    ) -> Experts:
        function = activation_named(activation)
        count, hidden, rows = gate_up.shape
        if count == 0 or (function.is_gated and rows % 2):
            raise ValueError(f"gate_up has shape {(count, rows, hidden)}; expected [E, 2I, H] with at least one expert")
        expected = (count, hidden, rows // 2 if function.is_gated else rows)
        if (shape := (down.shape[0], down.shape[2], down.shape[1])) != expected:
            raise ValueError(
                f"down has shape {shape}; expected {expected}, for {activation} after a gate_up of shape "
                f"{(count, rows, hidden)}"
            )
        if down.device != gate_up.device:
            raise ValueError(f"down is on {down.device}; expected {gate_up.device}, like gate_up")
        biases = _described_bias("gate_up_bias", gate_up_bias, gate_up), _described_bias("down_bias", down_bias, down)
        if not isinstance(weights_on_input, bool):
            raise TypeError(f"weights_on_input is {weights_on_input!r}; expected True or False")
        scheme, scales = optional_scheme("a_quant", a_quant), None
        if gate_up_input_scale is not None or down_input_scale is not None:
            scheme = scheme_for_given_scales(scheme)
            scales = (
                _described_scale(INPUT_SCALES[0], gate_up_input_scale, gate_up),
                _described_scale(INPUT_SCALES[1], down_input_scale, down),
            )
        return Experts(
            gate_up, down, *biases, function, scheme, _described_map(expert_map, down), scales, weights_on_input
        )

    @property
    def count(self) -> int:
        return self.gate_up.shape[0]

    @property
    def id_count(self) -> int:
        """How many experts the router chooses from."""
        return self.expert_map.shape[0] if self.expert_map else self.count

    @property
    def hidden(self) -> int:
        return self.gate_up.shape[1]

    @property
    def intermediate(self) -> int:
        return self.down.shape[1]

    @property
    def device(self) -> torch.device:
        return self.gate_up.device

    def check_call(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> None:
        check_tensor("x", x, ACTIVATION_DTYPES, device=self.device)
        if x.shape[-1:] != (self.hidden,):
            raise ValueError(f"x has shape {tuple(x.shape)}; expected [..., {self.hidden}], as gate_up is [E, 2I, H]")
        check_tensor("topk_ids", ids, ID_DTYPES, device=self.device)
        if ids.ndim != x.ndim or ids.shape[:-1] != x.shape[:-1]:
            raise ValueError(
                f"topk_ids has shape {tuple(ids.shape)}; expected a row of ids for each row of x, {tuple(x.shape)}"
            )
        check_tensor("topk_weights", weights, ACTIVATION_DTYPES, shape=ids.shape, device=self.device)
        if ids.numel() > MAX_EXTENT:
            raise ValueError(f"topk_ids has {ids.numel()} ids; expected at most {MAX_EXTENT}")

    def gemms(self, rows: int, dtype: torch.dtype) -> tuple[Problem, Problem]:
        """For sorted rows of `dtype`. Each GEMM quantizes its own A."""
        a = Strided(dtype, (self.hidden, 1))
        between, out = (Strided(inner_dtype(dtype), (columns, 1)) for columns in (self.intermediate, self.hidden))
        offsets = Strided(torch.int32, (1,))
        return (
            Problem(rows, a, self.gate_up, self.gate_up_bias, between, self.a_quant, self.activation, offsets=offsets),
            Problem(rows, between, self.down, self.down_bias, out, self.a_quant, offsets=offsets),
        )


def described_stack(name: str, stack: QuantTensor) -> Quantized:
    """An [E, N, K] weight as a GEMM takes it."""
    if not isinstance(stack, QuantTensor):
        raise TypeError(f"{name} is a {type(stack).__name__}; expected a QuantTensor (see quantize)")
    if len(stack.shape) != 3:
        raise ValueError(f"{name} has shape {tuple(stack.shape)}; expected a stack, with a matrix for each expert")
    return stack.description.transposed


def inner_dtype(dtype: torch.dtype) -> torch.dtype:
    """Of both GEMMs' results. In fp16, gate x up could overflow where the layer's result does not."""
    return torch.bfloat16 if dtype == torch.float16 else dtype


def scheme_for_given_scales(a_quant: Scheme | None) -> Scheme:
    """Each row has its expert's scale, whatever the block of `a_quant`."""
    if a_quant is None or a_quant.zero_point:
        raise ValueError(f"input scales were given with a_quant={a_quant}; expected a scheme without a zero point")
    return a_quant if a_quant.outer_scale else Scheme(a_quant.element, (1, -1), torch.float32)


def _described_scale(name: str, scale: Any, weight: Quantized) -> Array:
    if scale is None:
        raise ValueError(f"{name} is None; expected input scales for both GEMMs or for neither")
    check_tensor(name, scale, (torch.float32,), device=weight.device)
    if scale.shape not in ((), (1,), (count := weight.shape[0],)):
        raise ValueError(f"{name} has shape {tuple(scale.shape)}; expected one value, or {count}: one for each expert")
    return Array.of(scale)


def _described_map(expert_map: torch.Tensor | None, weight: Quantized) -> Array | None:
    if expert_map is None:
        return None
    check_tensor("expert_map", expert_map, ID_DTYPES, device=weight.device)
    if expert_map.ndim != 1 or not len(expert_map):
        raise ValueError(f"expert_map has shape {tuple(expert_map.shape)}; expected an entry for each id")
    return Array.of(expert_map)


def _described_bias(name: str, bias: torch.Tensor | None, weight: Quantized) -> Strided | None:
    if bias is None:
        return None
    check_tensor(name, bias, ACTIVATION_DTYPES, shape=(weight.shape[0], weight.shape[2]), device=weight.device)
    return Strided.of(bias)
