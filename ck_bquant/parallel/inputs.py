"""Quantizes a rank's columns of an input to the codes that they have when the whole input is quantized."""

import math
from dataclasses import replace

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.formats import ELEMENTS
from ck_bquant.ops.quantize import quantize
from ck_bquant.parallel.shards import bounds
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor


def shares_blocks(scheme: Scheme, columns: int, mesh: DeviceMesh) -> bool:
    """Whether any block has columns on two ranks. Every rank gets the same answer."""
    run, size = ceil_div(columns, mesh.size()), scheme.static_block[1]
    return run < columns and (size == -1 or run % size != 0)


def quantize_part(rows: torch.Tensor, scheme: Scheme, columns: int, mesh: DeviceMesh) -> QuantTensor:
    """`rows` has this rank's run of `columns`.

    A scale depends only on its block's extremes. So only those travel, and each piece is quantized with them.
    """
    (start, stop), (block_rows, block_columns) = bounds(columns, mesh), scheme.block
    length, size = stop - start, columns if block_columns == -1 else block_columns
    width = max(length, 1) if block_columns == -1 else math.gcd(size, start)
    count, tokens = ceil_div(length, width), rows.shape[0]
    if length % width:  # repeats change no extreme
        rows = torch.cat((rows, rows[:, -1:].expand(tokens, -length % width)), 1)
    pieces = rows.reshape(tokens, count, width)

    blocks = (start + width * torch.arange(count, device=rows.device)) // size
    own = torch.stack((pieces.amax(-1), -pieces.amin(-1)), -1).float()
    known = own.new_full((tokens, ceil_div(columns, size), 2), -torch.inf)
    known = known.scatter_reduce(1, blocks[:, None].expand_as(own), own, "amax")
    reaches = DTensor.from_local(known, mesh, [Partial("max")]).full_tensor().to(rows.dtype)
    extremes = torch.cat((reaches[..., :1], -reaches[..., 1:]), -1)

    outer = None
    if scheme.outer_scale:
        outer = quantize(extremes.flatten(1), replace(scheme, block=(block_rows, 2))).outer_scales
    wider = replace(scheme, block=(block_rows, width + 2))
    quantized = quantize(torch.cat((pieces, extremes.index_select(1, blocks)), -1).flatten(1), wider, scales=outer)
    codes = quantized.codes().reshape(tokens, count, width + 2)[..., :width].flatten(1)[:, :length]
    block = block_rows, -1 if block_columns == -1 and length else width
    return quantized.with_fields(data=ELEMENTS[scheme.element].pack(codes), block=block, shape=codes.shape)
