"""ck_bquant::moe."""

from typing import Any

import torch

from ck_bquant.base.modes import refuse_derivatives
from ck_bquant.ops.eager import moe as eager
from ck_bquant.ops.tracing import gemm, quantizers
from ck_bquant.ops.tracing.arguments import (
    flat_operand,
    keep_inputs,
    kept_inputs,
    operand_from,
    operand_schema,
    operand_slices,
    optional_scheme_text,
    scheme_from,
    unchecked_operand,
)
from ck_bquant.ops.tracing.library import define

_TENSORS = slice(0, 5)
_GATE_UP, _DOWN, _ = operand_slices(_TENSORS.stop, 2)
_OPTIONS, _MORE_TENSORS = slice(_DOWN.stop, _DOWN.stop + 3), slice(_DOWN.stop + 3, None)
_DEFAULTS = (None,) * (_OPTIONS.stop - 1) + (False, None, None, None)


def run(
    tensors: tuple[Any, ...], gate_up: Any, down: Any, activation: str, a_quant: Any, weights_on_input: bool
) -> torch.Tensor:
    """As the eager one."""
    refuse_derivatives(*tensors)
    stacks = (*flat_operand("gate_up", gate_up), *flat_operand("down", down))
    options = activation, optional_scheme_text(a_quant), weights_on_input
    return _moe(*tensors[_TENSORS], *stacks, *options, *tensors[_TENSORS.stop :])  # type: ignore[no-any-return]


def _real(*arguments: Any) -> torch.Tensor:
    arguments += _DEFAULTS[len(arguments) :]  # torch leaves out the last ones where they have their defaults
    activation, a_quant, weights_on_input = arguments[_OPTIONS]
    stacks = operand_from(*arguments[_GATE_UP]), operand_from(*arguments[_DOWN])
    tensors = arguments[_TENSORS] + arguments[_MORE_TENSORS]
    return eager.run(tensors, *stacks, activation, scheme_from(a_quant), weights_on_input)


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[Any, ...]:
    """The kernels keep nothing of what lies between the GEMMs, so this runs the layer again in torch's own ops."""
    inputs = kept_inputs(ctx)
    wanted = [at for at in range(_TENSORS.stop) if inputs[at] is not None and ctx.needs_input_grad[at]]
    if not wanted:  # an input scale gets none
        return (None,) * len(inputs)
    for at in wanted:
        inputs[at] = inputs[at].detach().requires_grad_()
    (x, ids, weights, *biases), (activation, a_quant, weights_on_input) = inputs[_TENSORS], inputs[_OPTIONS]
    stacks = unchecked_operand(*inputs[_GATE_UP]), unchecked_operand(*inputs[_DOWN])
    layer = eager.InTorchOps(gemm.run, quantizers.quantize, activation, scheme_from(a_quant), weights_on_input)
    with torch.enable_grad():
        x, ids, weights = (each.reshape(-1, each.shape[-1]) for each in (x, ids, weights))
        out = layer(*stacks, x, ids, weights, *biases, *inputs[_MORE_TENSORS])
    grads = torch.autograd.grad(out, [inputs[at] for at in wanted], grad.reshape(out.shape))
    return tuple(grads[wanted.index(at)] if at in wanted else None for at in range(len(inputs)))


_moe = define(
    "moe(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor? gate_up_bias, Tensor? down_bias, "
    f"{operand_schema('gate_up')}, {operand_schema('down')}, str activation, str? a_quant, "
    "bool weights_on_input=False, Tensor? expert_map=None, "
    "Tensor? gate_up_input_scale=None, Tensor? down_input_scale=None) -> Tensor",
    _real,
    lambda x, *rest: x.new_empty(x.shape),
)
torch.library.register_autograd(_moe, _backward, setup_context=lambda ctx, inputs, output: keep_inputs(ctx, inputs))
