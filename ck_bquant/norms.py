"""RMSNorm with quantized output: one kernel on a GPU, and the separate steps elsewhere."""

import math
from collections.abc import Callable

import torch

from ck_bquant.checks import check_tensor
from ck_bquant.dispatch import kernels_for, prepared
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.quantization import check_input, quantize
from ck_bquant.quantize_config import QuantizeConfig, checked_config
from ck_bquant.scheme import Scheme, as_scheme
from ck_bquant.tensor import QuantTensor
from ck_bquant.tracing import is_tracing, quantizers


def rms_norm_quantize(
    x: torch.Tensor, weight: torch.Tensor, scheme: Scheme | str, *, eps: float, config: QuantizeConfig | None = None
) -> QuantTensor:
    """Quantizes x / sqrt(mean(x^2) + eps) * weight, computed in fp32 and rounded to the dtype of `x`.

    Args:
        x: [M, K] or [E, M, K] in bf16, fp16 or fp32, with any strides. The mean is over K.
        weight: [K] in bf16, fp16 or fp32.
        scheme: A Scheme, or a name such as "mxfp8".
        eps: Not negative.
        config: Overrides how a GPU kernel divides the work.
    """
    if is_tracing():
        return quantizers.rms_norm_quantize(x, None, weight, scheme, eps, config)[0]
    return prepared(_prepare, (x, weight), (None, scheme, eps, config))(x, weight, None)[0]


def add_rms_norm_quantize(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    scheme: Scheme | str,
    *,
    eps: float,
    config: QuantizeConfig | None = None,
) -> tuple[QuantTensor, torch.Tensor]:
    """`rms_norm_quantize` of x + residual, and that sum as a new tensor that carries no gradient.

    `residual` has the shape and dtype of `x`.
    """
    if is_tracing():
        check_tensor("residual", residual, ACTIVATION_DTYPES)
        return quantizers.rms_norm_quantize(x, residual, weight, scheme, eps, config)
    return prepared(_prepare_with_residual, (x, weight, residual), (scheme, eps, config))(x, weight, residual)


_Run = Callable[..., tuple[QuantTensor, torch.Tensor]]


def _prepare_with_residual(
    x: torch.Tensor,
    weight: torch.Tensor,
    residual: torch.Tensor,
    scheme: Scheme | str,
    eps: float,
    config: QuantizeConfig | None,
) -> _Run:
    check_input(x)
    check_tensor("residual", residual, (x.dtype,), shape=x.shape, device=x.device)
    return _prepare(x, weight, residual, scheme, eps, config)


def _prepare(
    x: torch.Tensor,
    weight: torch.Tensor,
    residual: torch.Tensor | None,
    named: Scheme | str,
    eps: float,
    config: QuantizeConfig | None,
) -> _Run:
    scheme, config = as_scheme(named), checked_config(config)
    check_input(x)
    check_tensor("weight", weight, ACTIVATION_DTYPES, shape=x.shape[-1:], device=x.device)
    if not isinstance(eps, int | float):
        raise TypeError(f"eps is {eps!r}; expected a number")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps!r}; expected a finite number that is not negative")

    @torch.no_grad()
    def apart(x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None) -> tuple[QuantTensor, torch.Tensor]:
        total = x if residual is None else (x + residual).contiguous()
        values = total.float()
        normed = values * values.square().mean(-1, keepdim=True).add_(eps).rsqrt_() * weight.float()
        return quantize(normed.to(x.dtype), scheme, config=config), total

    kernels = kernels_for(x.device, x.shape)
    return (kernels and kernels.rms_norm_quantize(x, weight, residual, scheme, eps, config)) or apart
