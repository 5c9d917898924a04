"""cast: conversion by value to, from and between the eight-bit floating-point formats."""

from typing import Literal, overload

import torch

from ck_bquant.base.modes import is_tracing
from ck_bquant.formats import DTYPE_NAMED, E8M0, FLOAT_DTYPES
from ck_bquant.formats.packing import spread_grid
from ck_bquant.ops.eager import cast as eager
from ck_bquant.ops.tracing import quantizers as traced
from ck_bquant.tensor import QuantTensor

_OTHER_FLAVOUR = {"e4m3": "e4m3fnuz", "e4m3fnuz": "e4m3", "e5m2": "e5m2fnuz", "e5m2fnuz": "e5m2"}


@overload
def cast(
    x: torch.Tensor,
    element: str | torch.dtype,
    *,
    saturate: bool | None = None,
    rounding: Literal["nearest", "up", "zero"] | None = None,
) -> torch.Tensor: ...


@overload
def cast(x: QuantTensor, element: str | torch.dtype) -> QuantTensor: ...


def cast(
    x: torch.Tensor | QuantTensor,
    element: str | torch.dtype,
    *,
    saturate: bool | None = None,
    rounding: str | None = None,
) -> torch.Tensor | QuantTensor:
    """Converts values, without scales, rounding once. NaN stays NaN. The result is a new contiguous tensor.

    Args:
        x: A floating-point tensor of any shape and strides. Or an FP8 QuantTensor, to move it between its OCP and
            FNUZ flavours.
        element: "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz" or "e8m0"; from one of those also "bf16", "fp16", "fp32" or
            "fp64". Their torch dtypes will do too.
        saturate: Whether a value beyond the range, infinity included, becomes the largest one. If not it becomes
            infinity, or NaN in a format that has none. By default the formats without infinity saturate.
        rounding: For e8m0, whether the magnitude rounds "up" (the default) or toward "zero". The others round to
            "nearest", ties to even.
    """
    if isinstance(x, QuantTensor):
        if saturate is not None or rounding is not None:
            raise ValueError(f"saturate is {saturate!r} and rounding {rounding!r}; expected None for a QuantTensor")
        return _in_flavour(x, FLOAT_DTYPES[eager.dtype_of(element)])
    if saturate is not None and not isinstance(saturate, bool):
        raise TypeError(f"saturate is {saturate!r}; expected True, False or None")
    if is_tracing():
        return traced.cast(x, eager.dtype_of(element), saturate, rounding)
    return eager.cast(x, element, saturate, rounding)


def _in_flavour(x: QuantTensor, element: str) -> QuantTensor:
    if x.element not in _OTHER_FLAVOUR:
        raise ValueError(f"x holds {x.element} codes; expected one of {', '.join(_OTHER_FLAVOUR)}")
    if element == x.element:
        return x
    if element != _OTHER_FLAVOUR[x.element]:
        raise ValueError(f"element is {element!r}; expected {_OTHER_FLAVOUR[x.element]!r} for {x.element} codes")
    if x.packed_axis == -2:
        return _in_flavour(x.mT, element).mT  # keeps the layout

    codes, scales = x.codes().view(DTYPE_NAMED[x.element]), x.scales.detach()
    if element == "e4m3fnuz":
        codes, scales = _halved_under_doubled_scales(codes, scales, x.block)
    codes = cast(codes, element, saturate=False)
    result = QuantTensor(codes, scales, element=element, block=x.block, outer_scales=x.outer_scales)
    return result.preshuffle() if x.shuffle else result


def _halved_under_doubled_scales(
    codes: torch.Tensor, scales: torch.Tensor, block: tuple[int, int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """e4m3fnuz stops at 240, but holds half of every e4m3 value exactly."""
    values = scales.float()
    # Under a scale too large to double, the codes that do not fit stood for more than fp32 can hold.
    factors = torch.where((values * 2).isfinite(), 2.0, 1.0).bfloat16()
    doubled = values * factors
    if scales.dtype == E8M0:
        doubled = cast(doubled, E8M0)
    elif scales.dtype == torch.bfloat16:
        doubled = doubled.bfloat16()
    return cast(codes, "bf16").div_(spread_grid(factors, codes.shape, block)), doubled
