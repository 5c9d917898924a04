"""Values to codes and scales, in torch ops that never wait for the device."""

import math
from collections.abc import Iterator

import torch

from ck_bquant.formats import ELEMENTS, Element
from ck_bquant.packing import ceil_div, grid_shape, pack_codes, packed_shape, spread_grid
from ck_bquant.scaling import block_ranges, choose_scales, choose_zeros, poisoned
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor

# Values encoded at a time, which bounds the fp32 temporaries. A CPU wants them in cache, a GPU wants few launches.
_CPU_SLAB = 1 << 19
_GPU_SLAB = 1 << 23


def quantize_in_torch(x: torch.Tensor, scheme: Scheme, scales: torch.Tensor | None) -> QuantTensor:
    """`quantize` for checked arguments, on any device and for any scheme."""
    element = ELEMENTS[scheme.element]
    x = x.detach()
    block = _sizes(scheme.block, x.shape)
    marks_nan = scales is not None and element.is_fp8
    below, above = _ranges(x, scheme)
    if scales is None:
        scales = choose_scales(below, above, scheme, scheme.scale_dtype or x.dtype).contiguous()
    else:
        scales = scales_to_keep(x, scheme, scales)
    zeros = choose_zeros(below, scales).contiguous() if scheme.zero_point else None
    del below, above

    data = x.new_empty(packed_shape(x.shape, element), dtype=torch.uint8)
    for slab in _slabs(x) if _has_values(x) else ():
        divisor = _grid_over(slab, scales, x.shape, block)
        # A given scale of 0 makes every code stand for 0.
        scaled = x[slab] / divisor.masked_fill(divisor == 0, math.inf)
        scaled.nan_to_num_(0)
        if marks_nan:
            scaled.masked_fill_(~x[slab].isfinite(), math.nan)
        zero = None if zeros is None else _grid_over(slab, zeros, x.shape, block)
        data[slab] = pack_codes(_encode(scaled, element, zero), element)
    data = data.view(element.stored_dtype)
    return QuantTensor(data, scales, element=scheme.element, block=scheme.block, shape=x.shape, zeros=zeros)


def scales_to_keep(x: torch.Tensor, scheme: Scheme, given: torch.Tensor) -> torch.Tensor:
    """The given scales, row-major. Unless the codes can say so themselves, they are NaN where a block is not finite."""
    given = given.detach()
    if not ELEMENTS[scheme.element].is_fp8:
        below, above = _ranges(x.detach(), scheme)
        given = poisoned(given, ~(below + above).isfinite())
    return given.contiguous()


def _has_values(x: torch.Tensor) -> bool:
    return x.numel() > 0 and not x.is_meta


def _ranges(x: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    if _has_values(x):
        return block_ranges(x, _sizes(scheme.block, x.shape))
    nothing = x.new_zeros(grid_shape(x.shape, scheme.block), dtype=torch.float64)
    return nothing, nothing


def _sizes(block: tuple[int, int], shape: torch.Size) -> tuple[int, int]:
    """The block with -1, and any size beyond its axis, replaced by the length of that axis."""
    rows, columns = (
        extent if size == -1 else min(size, extent) for size, extent in zip(block, shape[-2:], strict=True)
    )
    return rows, columns


def _slabs(x: torch.Tensor) -> Iterator[tuple[slice, ...]]:
    """Indices that cover `x` in runs of whole rows."""
    budget = _CPU_SLAB if x.is_cpu else _GPU_SLAB
    rows, columns = x.shape[-2:]
    row_step, matrix_step = max(1, budget // columns), max(1, budget // (rows * columns))
    row_runs = [slice(first, min(first + row_step, rows)) for first in range(0, rows, row_step)]
    if x.ndim == 2:
        return ((run,) for run in row_runs)
    return ((slice(first, first + matrix_step), run) for first in range(0, len(x), matrix_step) for run in row_runs)


def _grid_over(slab: tuple[slice, ...], grid: torch.Tensor, shape: torch.Size, block: tuple[int, int]) -> torch.Tensor:
    """The grid's values in fp32, such that they broadcast against the slab. A slab may begin inside a block."""
    *matrices, rows = slab
    first = rows.start // block[0]
    part = grid[(*matrices, slice(first, ceil_div(rows.stop, block[0])))].float()
    if block[0] > 1 and part.shape[-2] > 1:
        part = part.index_select(-2, torch.arange(rows.start, rows.stop, device=grid.device) // block[0] - first)
    return spread_grid(part, shape, (1, block[1]))


def _encode(scaled: torch.Tensor, element: Element, zero: torch.Tensor | None) -> torch.Tensor:
    """The nearest codes, ties to even, as uint8. Overwrites `scaled`."""
    if element.default_zero is not None:
        return scaled.round_().add_(element.default_zero if zero is None else zero).clamp_(0, 15).to(torch.uint8)
    if element.dtype == torch.int8:
        return scaled.round_().clamp_(-128, 127).to(torch.int8).view(torch.uint8)
    scaled.clamp_(-element.largest, element.largest)
    if element.name == "e2m1":
        return _encode_e2m1(scaled)
    return scaled.to(element.dtype).view(torch.uint8)


def _encode_e2m1(scaled: torch.Tensor) -> torch.Tensor:
    # Codes step by 0.5 up to 2, by 1 up to 4 and then by 2. That curve is concave: the least of three lines.
    size = scaled.abs()
    code = torch.minimum((size * 2).round_(), size.round().add_(2))
    code = torch.minimum(code, size.mul_(0.5).round_().add_(4))
    return code.to(torch.uint8).add_(scaled.signbit(), alpha=8)
