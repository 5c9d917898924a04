"""moe: a layer of experts. On a GPU it is two grouped GEMMs between two kernels; elsewhere torch ops route the rows."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from ck_bquant.dispatch import kernels_for, prepared
from ck_bquant.moe_problem import Experts, described_stack, inner_dtype
from ck_bquant.ops import autocast, grouped_gemm, is_autocasting
from ck_bquant.problem import Quantized
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor
from ck_bquant.tracing import is_tracing, refuse_derivatives
from ck_bquant.tracing import moe as traced

Layer = Callable[..., torch.Tensor]
"""Takes x, the ids, their weights, gate_up, down and the two biases."""


def moe(
    x: torch.Tensor,
    gate_up: QuantTensor,
    down: QuantTensor,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: str = "swiglu",
    a_quant: Scheme | str | None = None,
) -> torch.Tensor:
    """For each token, the weighted sum of down(activation(gate_up(x))) over the experts that it names.

    Args:
        x: [..., H] in bf16, fp16 or fp32. The result has the same shape and dtype.
        gate_up: [E, 2I, H], or [E, I, H] for an activation that has no gate.
        down: [E, H, I].
        topk_ids: [..., top_k] in int32 or int64. An id outside [0, E) adds nothing.
        topk_weights: In the shape of `topk_ids`, in bf16, fp16 or fp32.
        gate_up_bias: [E, 2I].
        down_bias: [E, H].
        activation: As for `gemm`: "swiglu", "geglu", "geglu_tanh", gpt-oss's "clamped_swiglu" and others.
        a_quant: Quantizes the input of each of the two GEMMs.
    """
    if is_autocasting():
        x = autocast(x)
    tensors = (x, topk_ids, topk_weights, gate_up_bias, down_bias)
    if is_tracing():
        return traced.run(tensors, gate_up, down, activation, a_quant)
    if forward_ad._current_level >= 0:
        refuse_derivatives(*tensors)
    options = (described_stack("gate_up", gate_up), described_stack("down", down), activation, a_quant)
    needs_grad = torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in tensors)
    layer = prepared(_prepare, tensors, (*options, needs_grad))
    return layer(x, topk_ids, topk_weights, gate_up, down, gate_up_bias, down_bias)


def _prepare(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    gate_up: Quantized,
    down: Quantized,
    activation: str,
    a_quant: Scheme | str | None,
    needs_grad: bool,
) -> Layer:
    experts = Experts.checked(gate_up, down, gate_up_bias, down_bias, activation, a_quant)
    experts.check_call(x, ids, weights)
    if x.ndim != 2:
        return partial(_on_flat_tokens, experts)
    if not needs_grad and (kernels := kernels_for(x.device, (*ids.shape, experts.hidden))):
        from ck_bquant.gpu.moe import prepare_layer

        if layer := prepare_layer(kernels.machine, experts, x, ids, weights):
            return layer
    return partial(routed_by_torch, activation, experts.a_quant)


def _on_flat_tokens(experts: Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> Any:
    gate_up, down, gate_up_bias, down_bias = rest
    flat_x, ids, weights = (each.reshape(math.prod(x.shape[:-1]), each.shape[-1]) for each in (x, ids, weights))
    options: dict[str, Any] = {"activation": experts.activation.name, "a_quant": experts.a_quant}
    return moe(flat_x, gate_up, down, ids, weights, gate_up_bias=gate_up_bias, down_bias=down_bias, **options).view(
        x.shape
    )


def routed_by_torch(
    activation: str,
    a_quant: Scheme | None,
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    gate_up: QuantTensor,
    down: QuantTensor,
    gate_up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
) -> torch.Tensor:
    """Differentiable, and with no host sync. Slots that name no expert sort last, and their rows are zero."""
    count = gate_up.shape[0]
    is_idle = (ids < 0) | (ids >= count)
    sorted_ids, slots = ids.masked_fill(is_idle, count).flatten().sort(stable=True)
    every_id = torch.arange(count, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(sorted_ids, every_id, right=True, out_int32=True)
    rows = x.index_select(0, slots // max(ids.shape[1], 1)).masked_fill_((sorted_ids == count)[:, None], 0)

    multiply = partial(grouped_gemm, offsets=offsets, a_quant=a_quant, out_dtype=inner_dtype(x.dtype))
    rows = multiply(rows, gate_up.mT, bias=gate_up_bias, activation=activation)
    rows = multiply(rows, down.mT, bias=down_bias)

    positions, factors = slots.argsort().view(ids.shape), weights.float().masked_fill(is_idle, 0)
    sums = x.new_zeros(x.shape, dtype=torch.float32)
    for slot in range(ids.shape[1]):
        sums.addcmul_(rows.index_select(0, positions[:, slot]), factors[:, slot, None])
    return sums.to(x.dtype)
