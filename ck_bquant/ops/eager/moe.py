"""moe."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from ck_bquant.base.modes import refuse_derivatives
from ck_bquant.formats.activations import activation_named
from ck_bquant.formats.descriptions import Array
from ck_bquant.ops.backends import backend_for
from ck_bquant.ops.eager import gemm
from ck_bquant.ops.eager.quantize import quantize
from ck_bquant.plan.experts import Experts, described_stack, inner_dtype, scheme_for_given_scales
from ck_bquant.plan.memo import prepared
from ck_bquant.plan.operands import MOE_INPUTS, MoeOperands
from ck_bquant.plan.runner import Runner
from ck_bquant.plan.validation import Arguments
from ck_bquant.scheme import Scheme
from ck_bquant.tensor_ops.routing import local_ids, scales_of_rows, sorted_rows, weighted_sums


def run(tensors: tuple[Any, ...], gate_up: Any, down: Any, *options: Any) -> torch.Tensor:
    """`tensors` are MOE_INPUTS without the stacks. `options` are the activation, a_quant and weights_on_input."""
    stacks = described_stack("gate_up", gate_up), described_stack("down", down)
    return run_described(tensors, gate_up, down, (*stacks, *options))


def run_described(tensors: tuple[Any, ...], gate_up: Any, down: Any, layer: tuple[Any, ...]) -> torch.Tensor:
    """For a caller that knows the weights' descriptions. `layer` has those, transposed, and then the options."""
    if forward_ad._current_level >= 0:
        refuse_derivatives(*tensors)
    needs_grad = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors[:5])
    return prepared(_prepare, tensors, (*layer, needs_grad))(gate_up, down, *tensors)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class InTorchOps:
    """The layer in ops that autograd knows, around two grouped GEMMs. It is called with MOE_INPUTS, for flat tokens."""

    multiply: Callable[..., Any]
    """Takes a GEMM's Arguments."""
    quantize: Callable[..., Any]
    """Takes all the arguments of `quantize`, in their order."""
    activation: str | Callable[[torch.Tensor], torch.Tensor]
    a_quant: Scheme | None
    weights_on_input: bool

    def __call__(self, gate_up: Any, down: Any, *tensors: Any) -> torch.Tensor:
        x, ids, weights, gate_up_bias, down_bias, expert_map, gate_up_scale, down_scale = tensors
        count, ids = gate_up.shape[0], local_ids(ids, expert_map)
        before, after = (weights, None) if self.weights_on_input else (None, weights)
        rows, positions, offsets = sorted_rows(x, ids, before, count)
        first, activation = self.arguments(rows, gate_up, offsets, gate_up_bias, gate_up_scale), self.activation
        rows = (
            self._product(first, rows, activation)
            if isinstance(activation, str)
            else activation(self._product(first, rows))
        )
        rows = self._product(self.arguments(rows, down, offsets, down_bias, down_scale), rows)
        return weighted_sums(rows, positions, ids, after, count).to(x.dtype)

    def arguments(self, rows: Any, stack: Any, offsets: torch.Tensor, bias: Any, scale: Any) -> Arguments:
        """Of one of the GEMMs, without its activation."""
        a_quant, dtype = self.a_quant, inner_dtype(rows.dtype)
        if scale is not None:
            scales = scales_of_rows(scale, offsets, rows.shape[0])
            rows, a_quant = self.quantize(rows.detach(), scheme_for_given_scales(a_quant), scales, None, None), None
        return Arguments(rows, stack.mT, offsets, bias, a_quant, out_dtype=dtype)

    def _product(self, arguments: Arguments, rows: torch.Tensor, activation: str | None = None) -> Any:
        if arguments.a is rows or not (torch.is_grad_enabled() and rows.requires_grad):
            return self.multiply(*arguments._replace(activation=activation))
        sums = self.multiply(*arguments._replace(out_dtype=torch.float32))
        # This adds 0, and passes the gradient straight through the given scales.
        sums = sums + self.multiply(
            *Arguments(rows - rows.detach(), arguments.b, arguments.offsets, out_dtype=arguments.out_dtype)
        )
        return (activation_named(activation).function(sums) if activation else sums).to(arguments.out_dtype)


def _prepare(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> Runner:
    *layer, needs_grad = rest
    experts = Experts.checked(*layer)
    experts.check_call(x, ids, weights)
    options = experts.activation.name, experts.a_quant, experts.weights_on_input
    if x.ndim != 2:
        return partial(_on_flat_tokens, options)
    if needs_grad:
        return InTorchOps(gemm.run, quantize, *options)
    backend, operands = backend_for(x.device), MoeOperands.given(experts, *map(Array.of, (x, ids, weights)))
    return backend.runner(MOE_INPUTS, lambda plan: backend.moe(plan, experts, operands))


def _on_flat_tokens(options: tuple[Any, ...], gate_up: Any, down: Any, x: torch.Tensor, *tensors: Any) -> torch.Tensor:
    flat = (each.reshape(math.prod(x.shape[:-1]), each.shape[-1]) for each in (x, *tensors[:2]))
    return run((*flat, *tensors[2:]), gate_up, down, *options).view(x.shape)
