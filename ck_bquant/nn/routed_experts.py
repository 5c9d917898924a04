"""Experts whose activation or call only the model knows: a function of its own, or Llama 4's sorted rows."""

from typing import Any

import torch

from ck_bquant.base.modes import is_tracing
from ck_bquant.formats.activations import ACTIVATIONS, Activation, activation_named
from ck_bquant.nn.experts import QuantExperts
from ck_bquant.ops.eager.moe import InTorchOps
from ck_bquant.ops.gemm import autocast
from ck_bquant.ops.moe import in_torch_ops
from ck_bquant.plan.experts import Experts, inner_dtype
from ck_bquant.plan.problem import Problem
from ck_bquant.plan.validation import checked_call
from ck_bquant.tensor import QuantTensor


class TorchActivation(Activation):
    """One that no kernel has."""

    def __reduce__(self) -> Any:
        return type(self), (self.name, self.function, self.gate)


class RoutedExperts(QuantExperts):
    """Two grouped GEMMs, with torch ops that sort the rows, apply the activation and add up. It never waits."""

    def __init__(self, gate_up: QuantTensor, down: QuantTensor, activation: Activation, **options: Any) -> None:
        super().__init__(gate_up, down, activation=_shaped_like(activation), **options)
        self.activation, self.function = activation.name, activation

    @property
    def description(self) -> Experts:
        return self._described(_shaped_like(self.function))

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        x: torch.Tensor = autocast(hidden_states)
        if not is_tracing():
            self.description.check_call(x, top_k_index, top_k_weights)
        tokens = x.shape[:-1].numel()
        flat = [each.reshape(tokens, each.shape[-1]) for each in (x, top_k_index, top_k_weights)]
        with torch.autocast(x.device.type, enabled=False):
            out = self._layer()(self._operand("gate_up_"), self._operand("down_"), *flat, *self._tensors())
        return out.view(x.shape)

    def problems(self, row: torch.Tensor) -> list[Problem]:
        """Those of the two GEMMs, for an input like the [1, H] `row`. It compiles the quantizers."""
        offsets = torch.ones(self.num_experts, dtype=torch.int32, device=row.device)
        middle, layer = row.new_zeros((1, self.intermediate_dim), dtype=inner_dtype(row.dtype)), self._layer()
        first = layer.arguments(row, self.gate_up, offsets, self.gate_up_bias, self.gate_up_input_scale)
        second = layer.arguments(middle, self.down, offsets, self.down_bias, self.down_input_scale)
        return [checked_call(each).problem for each in (first, second)]

    def _layer(self) -> InTorchOps:
        return in_torch_ops(self.function.function, self.a_quant, self.weights_on_input)


def activation_of(experts: QuantExperts) -> Activation:
    return experts.function if isinstance(experts, RoutedExperts) else activation_named(experts.activation)


def route_presorted(experts: Any, arguments: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """A pre-hook for Llama 4's call, whose one input has every token once for each expert, times the router's score.

    The score is 0 where a token does not go to an expert. A row of zeros gives zeros, so it is not multiplied.
    """
    if len(arguments) != 1:
        return arguments
    rows = arguments[0].reshape(experts.num_experts, -1, arguments[0].shape[-1])
    every_id = torch.arange(experts.num_experts, device=rows.device)[:, None]
    ids = torch.where(rows.any(-1), every_id, -1).view(-1, 1)
    return rows.flatten(0, 1), ids, rows.new_ones(ids.shape)


def is_presorted(experts: torch.nn.Module) -> bool:
    return route_presorted in experts._forward_pre_hooks.values()


def _shaped_like(activation: Activation) -> str:
    """The name of an activation that takes weights of the same shapes."""
    return next(name for name, known in ACTIVATIONS.items() if known.gate == activation.gate)
