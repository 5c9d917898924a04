"""moe: a layer of experts. On a GPU it is two grouped GEMMs between two kernels; elsewhere torch ops route the rows."""

from collections.abc import Callable

import torch

from ck_bquant.base.modes import is_autocasting, is_tracing
from ck_bquant.ops.eager import gemm as eager_gemm
from ck_bquant.ops.eager import moe as eager
from ck_bquant.ops.eager import quantize as eager_quantize
from ck_bquant.ops.gemm import autocast
from ck_bquant.ops.tracing import gemm as traced_gemm
from ck_bquant.ops.tracing import moe as traced
from ck_bquant.ops.tracing import quantizers
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor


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
    gate_up_input_scale: torch.Tensor | None = None,
    down_input_scale: torch.Tensor | None = None,
    expert_map: torch.Tensor | None = None,
    weights_on_input: bool = False,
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
        activation: As for `gemm`: "swiglu", "geglu", gpt-oss's "clamped_swiglu", "swiglu(limit=10)" and others.
        a_quant: Quantizes the input of each of the two GEMMs.
        gate_up_input_scale: One fp32 value, or [E], that `a_quant` uses in place of scales chosen from the input.
        down_input_scale: The same for the second GEMM. Give both or neither.
        expert_map: For each id, in int32 or int64, its expert's index in the stacks, or -1 if it adds nothing here.
        weights_on_input: Whether `topk_weights` multiply x, as in Llama 4, rather than the experts' results.
    """
    if is_autocasting():
        x = autocast(x)
    tensors = (x, topk_ids, topk_weights, gate_up_bias, down_bias, expert_map, gate_up_input_scale, down_input_scale)
    return (traced.run if is_tracing() else eager.run)(tensors, gate_up, down, activation, a_quant, weights_on_input)


def in_torch_ops(
    activation: Callable[[torch.Tensor], torch.Tensor], a_quant: Scheme | None, weights_on_input: bool
) -> eager.InTorchOps:
    """The layer for an activation that no kernel has."""
    if is_tracing():
        return eager.InTorchOps(traced_gemm.run, quantizers.quantize, activation, a_quant, weights_on_input)
    return eager.InTorchOps(eager_gemm.run, eager_quantize.quantize, activation, a_quant, weights_on_input)
