"""RMSNorm, with or without a residual and a quantized result."""

import math
from typing import Any

import torch

from ck_bquant.base.checks import check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.formats.descriptions import Array
from ck_bquant.ops.backends import backend_for
from ck_bquant.ops.eager.quantize import check_rows
from ck_bquant.plan.launches import Buffer, Plan
from ck_bquant.plan.memo import prepared
from ck_bquant.plan.quantize_config import checked_config
from ck_bquant.plan.runner import Runner
from ck_bquant.scheme import Scheme


def rms_norm(
    x: Any, residual: Any, weight: Any, scheme: Scheme | None, eps: Any, config: Any
) -> tuple[Any, torch.Tensor]:
    """The result, and the values that were normed."""
    return prepared(_prepare, (x, residual, weight), (scheme, eps, config))(x, residual, weight)  # type: ignore[no-any-return]


def check_operands(x: Any, residual: Any, weight: Any, eps: Any) -> None:
    check_rows(x)
    if residual is not None:
        check_tensor("residual", residual, (x.dtype,), shape=x.shape, device=x.device)
    check_tensor("weight", weight, ACTIVATION_DTYPES, shape=x.shape[-1:], device=x.device)
    if not isinstance(eps, int | float):
        raise TypeError(f"eps is {eps!r}; expected a number")
    if not 0 <= eps < math.inf:
        raise ValueError(f"eps is {eps!r}; expected a finite number that is not negative")


def _prepare(x: Any, residual: Any, weight: Any, scheme: Scheme | None, eps: Any, config: Any) -> Runner:
    check_operands(x, residual, weight, eps)
    config, backend = checked_config(config), backend_for(x.device)
    given = Buffer("x", Array.of(x)), Buffer("weight", Array.of(weight)), Buffer.optional("residual", residual)

    def build(plan: Plan) -> tuple[Buffer[Any], ...]:
        return backend.rms_norm(plan, *given, scheme, eps, config)

    return backend.runner(("x", "residual", "weight"), build)
