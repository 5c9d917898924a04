"""An expert's gate and up projections, as two matrices or as the rows of one. No value changes."""

import math
from collections.abc import Sequence

import torch

from ck_bquant.tensor import QuantTensor
from ck_bquant.tensor_ops.regions import cat, with_block


def rows_joined(gate: torch.Tensor, up: torch.Tensor, interleaved: bool) -> torch.Tensor:
    return torch.stack((gate, up), int(interleaved)).flatten(0, 1)


def row_halves(rows: torch.Tensor, interleaved: bool) -> Sequence[torch.Tensor]:
    """The inverse of `rows_joined`."""
    return (rows[0::2], rows[1::2]) if interleaved else rows.chunk(2)


def joined(gate: QuantTensor, up: QuantTensor, interleaved: bool) -> QuantTensor:
    """Two matrices of one shape, as the rows of one."""
    halved = cat([gate, up])
    if not interleaved:
        return halved
    rows = gate.shape[0]
    by_row = with_block(halved, (1, halved.block[1])).with_outer_scales_along(-2)
    return by_row.map_parts(lambda part: rows_joined(part[:rows], part[rows:], True))


def halves(weight: QuantTensor, interleaved: bool) -> list[QuantTensor]:
    """The inverse of `joined`. Both have the same block."""
    if interleaved:
        return [weight[0::2], weight[1::2]]
    rows, (height, width) = weight.shape[0] // 2, weight.block
    if height != -1:
        weight = with_block(weight, (math.gcd(height, rows), width))
    return [weight[:rows], weight[rows:]]
