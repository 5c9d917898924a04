"""A Problem as the kernels see it: compile-time types and layouts, and matrices with K along their columns."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import StrEnum, auto

import torch

from ck_bquant.formats import Element
from ck_bquant.gpu.shuffle import SLAB_ROWS, UNIT_K
from ck_bquant.packing import ceil_div, round_up
from ck_bquant.problem import ALIGNMENT, Problem, Quantized

WHOLE_AXIS = 0
TUNED_BLOCK_K = 32
"""The decode and Hopper pipelines take blocks that are multiples of this along K."""


class Layout(StrEnum):
    """See include/ck_bquant/tile/tensor_view.hpp."""

    along_k = auto()
    across_k = auto()
    shuffled = auto()
    shuffled_across = auto()


@dataclass(frozen=True)
class KernelProblem:
    """The part of a Problem that is compiled into a kernel."""

    a_dtype: torch.dtype
    a_layout: Layout
    element: Element
    b_layout: Layout
    block_k: int
    block_n: int
    scale_dtype: torch.dtype
    has_zeros: bool
    bias_dtype: torch.dtype
    out_dtype: torch.dtype
    aligned_out_rows: bool

    @staticmethod
    def of(problem: Problem) -> KernelProblem:
        b, out = problem.b, problem.out
        block_k, block_n = (
            WHOLE_AXIS if size == -1 or size >= extent else size for size, extent in zip(b.block, b.shape, strict=True)
        )
        return KernelProblem(
            a_dtype=problem.a.dtype,
            a_layout=_a_layout(problem),
            element=b.element,
            b_layout=_b_layout(b),
            block_k=block_k,
            block_n=block_n,
            scale_dtype=b.scales.dtype,
            has_zeros=b.zeros is not None,
            bias_dtype=(problem.bias or problem.a).dtype,
            out_dtype=out.dtype,
            aligned_out_rows=out.aligned
            and out.strides[1] == 1
            and all(count * out.dtype.itemsize % ALIGNMENT == 0 for count in (out.strides[0], problem.n)),
        )

    def scale_run(self, tile_k: int) -> int:
        """The longest run of K, within aligned tiles, that has one scale."""
        return math.gcd(tile_k, self.block_k)


@dataclass(frozen=True)
class ByteMatrix:
    """An operand whose rows are contiguous and start on 16 bytes, as asynchronous copies need."""

    rows: int
    row_bytes: int
    pitch: int


def a_matrix(problem: Problem) -> ByteMatrix | None:
    a, step = problem.a, 1 if _a_layout(problem) is Layout.along_k else -1
    return _byte_matrix((problem.m, problem.k)[::step], a.strides[::step], a.dtype.itemsize, a.aligned)


def b_matrix(b: Quantized) -> ByteMatrix | None:
    k, n = b.shape
    per_byte = 8 // b.element.bits
    match _b_layout(b):
        case Layout.along_k:
            shape, strides = (n, ceil_div(k, per_byte)), b.data.strides[::-1]
        case Layout.across_k:
            shape, strides = (k, ceil_div(n, per_byte)), b.data.strides
        case Layout.shuffled:
            shape, strides = (ceil_div(n, SLAB_ROWS), round_up(k, UNIT_K) * SLAB_ROWS // per_byte), b.data.strides
        case Layout.shuffled_across:
            return None
    return _byte_matrix(shape, strides, 1, b.data.aligned)


def _byte_matrix(shape: tuple[int, ...], strides: tuple[int, ...], item: int, aligned: bool) -> ByteMatrix | None:
    rows, row_bytes = shape[0], shape[1] * item
    pitch = strides[0] * item if rows > 1 else round_up(row_bytes, ALIGNMENT)
    usable = aligned and (strides[1] == 1 or shape[1] == 1) and pitch % ALIGNMENT == 0 and pitch >= row_bytes
    return ByteMatrix(rows, row_bytes, pitch) if usable else None


def _a_layout(problem: Problem) -> Layout:
    row_stride, k_stride = problem.a.strides
    return Layout.across_k if row_stride == 1 and k_stride != 1 and problem.m > 1 else Layout.along_k


def _b_layout(b: Quantized) -> Layout:
    if b.shuffle:
        return Layout.shuffled if b.packed_axis == -2 else Layout.shuffled_across
    if b.element.bits == 4:
        return Layout.along_k if b.packed_axis == -2 else Layout.across_k
    k_stride, n_stride = b.data.strides
    return Layout.across_k if n_stride == 1 and k_stride != 1 else Layout.along_k
