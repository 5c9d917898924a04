"""RMSNorm, with or without a residual and a quantized result."""

import math
from functools import partial
from typing import Any

import torch

from ck_bquant.base.checks import check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.formats.descriptions import Array
from ck_bquant.ops.backends import backend_for
from ck_bquant.ops.eager import ahead
from ck_bquant.ops.eager.quantize import check_rows
from ck_bquant.plan.launches import Buffer, Plan
from ck_bquant.plan.memo import prepared
from ck_bquant.plan.quantize_config import checked_config
from ck_bquant.plan.runner import Runner
from ck_bquant.scheme import Scheme

_INPUTS = ("x", "residual", "weight")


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
    gain = Buffer("weight", Array.of(weight))

    def build(shape: tuple[int, ...], plan: Plan) -> tuple[Buffer[Any], ...]:
        added = None if residual is None else Buffer("residual", Array.of(residual).layout.shaped(*shape))
        return backend.rms_norm(plan, Buffer("x", Array.of(x).layout.shaped(*shape)), gain, added, scheme, eps, config)

    def plans_up_to(rows: int) -> list[Plan]:
        """A few tokens have one kernel, and many another."""
        return [backend.planned(_INPUTS, partial(build, (count, x.shape[1]))) for count in (1, rows)]

    if x.ndim == 2:
        layouts = tuple(None if each is None else Array.of(each).layout for each in (x, residual))
        ahead.prepare_other_sizes(backend, (layouts, gain, scheme, config), plans_up_to)
    return backend.runner(_INPUTS, partial(build, tuple(x.shape)))
