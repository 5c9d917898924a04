"""RMSNorm, with a dense or a quantized result: one kernel on a GPU, and the separate steps elsewhere."""

from typing import Any

import torch
from torch.autograd import forward_ad

from ck_bquant.base.checks import check_tensor
from ck_bquant.base.modes import is_tracing, is_transformed
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.ops.eager import norms as eager
from ck_bquant.ops.tracing import quantizers as traced
from ck_bquant.plan.quantize_config import QuantizeConfig
from ck_bquant.scheme import Scheme, as_scheme
from ck_bquant.tensor import QuantTensor
from ck_bquant.tensor_ops.norms import rms_norm_in_torch


def rms_norm(x: torch.Tensor, weight: torch.Tensor, *, eps: float) -> torch.Tensor:
    """x / sqrt(mean(x^2) + eps) * weight, computed in fp32 and rounded to the dtype of `x`.

    Unlike torch's kernel, it lets the GEMM after it start early.

    Args:
        x: [M, K] or [E, M, K] in bf16, fp16 or fp32, with any strides. The mean is over K.
        weight: [K] in bf16, fp16 or fp32.
        eps: Not negative.
    """
    return _dense(x, None, weight, eps)[0]


def add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, *, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """`rms_norm` of x + residual, and that sum. `residual` has the shape and dtype of `x`."""
    return _dense(x, _required(residual), weight, eps)


def rms_norm_quantize(
    x: torch.Tensor, weight: torch.Tensor, scheme: Scheme | str, *, eps: float, config: QuantizeConfig | None = None
) -> QuantTensor:
    """`quantize(rms_norm(x, weight, eps=eps), scheme, config=config)`."""
    return _run(x, None, weight, as_scheme(scheme), eps, config)[0]  # type: ignore[no-any-return]


def add_rms_norm_quantize(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    scheme: Scheme | str,
    *,
    eps: float,
    config: QuantizeConfig | None = None,
) -> tuple[QuantTensor, torch.Tensor]:
    """`add_rms_norm` with its first result quantized. The sum carries no gradient."""
    return _run(x, _required(residual), weight, as_scheme(scheme), eps, config)


def _required(residual: Any) -> Any:
    if not isinstance(residual, torch.Tensor):
        check_tensor("residual", residual, ACTIVATION_DTYPES)
    return residual


def _dense(x: Any, residual: Any, weight: Any, eps: float) -> tuple[torch.Tensor, torch.Tensor]:
    if not _may_need_derivatives(x, residual, weight):
        return _run(x, residual, weight, None, eps, None)
    eager.check_operands(x, residual, weight, eps)
    total = x if residual is None else x + residual
    return rms_norm_in_torch(total, weight, eps), total


def _may_need_derivatives(*operands: object) -> bool:
    """The kernel has none. A transform hides requires_grad."""
    if forward_ad._current_level >= 0 or is_transformed():
        return True
    return torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in operands)


def _run(x: Any, residual: Any, weight: Any, scheme: Scheme | None, eps: float, config: Any) -> tuple[Any, Any]:
    return (traced if is_tracing() else eager).rms_norm(x, residual, weight, scheme, eps, config)  # type: ignore[no-any-return]
