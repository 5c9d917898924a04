"""A Problem as the kernels see it: compile-time types and layouts, and matrices with K along their columns."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import StrEnum, auto

import torch

from ck_bquant.base.arithmetic import ceil_div, round_up
from ck_bquant.formats import Element
from ck_bquant.formats.activations import Activation
from ck_bquant.formats.descriptions import Quantized
from ck_bquant.formats.packing import ALIGNMENT
from ck_bquant.gpu.cxx_types import WHOLE_AXIS
from ck_bquant.gpu.gemm.shuffle import SLAB_ROWS, UNIT_K
from ck_bquant.plan.problem import Problem
from ck_bquant.scheme import Scheme

TUNED_BLOCK_K = 32
"""The tuned pipelines take blocks that are multiples of this along K."""
FINE_BLOCK_K = 16
"""And of this, one step of the 16-bit instruction, if the weight is preshuffled or has fine scales."""
LONGEST_INT32_RUN = 1 << 16
"""A sum of twice as many products of int8 can overflow."""


class Layout(StrEnum):
    """See include/ck_bquant/tile/tensor_view.hpp."""

    along_k = auto()
    across_k = auto()
    shuffled = auto()
    shuffled_across = auto()


@dataclass(frozen=True)
class QuantizedType:
    """See Quantized in include/ck_bquant/tile/quantized.hpp."""

    element: Element
    block_k: int
    block_rows: int
    scale_dtype: torch.dtype
    has_zeros: bool
    has_outer_scales: bool = False

    @staticmethod
    def of(operand: Quantized, k_axis: int) -> QuantizedType:
        block_k, block_rows = (max(operand.block[axis], WHOLE_AXIS) for axis in (k_axis, -3 - k_axis))
        if block_k >= operand.shape[k_axis]:
            block_k = WHOLE_AXIS
        parts = operand.zeros is not None, operand.outer_scales is not None
        return QuantizedType(operand.element, block_k, block_rows, operand.scales.dtype, *parts)

    @property
    def fits_int8(self) -> bool:
        return self.element.fits_int8(has_zeros=self.has_zeros)

    @property
    def has_short_runs(self) -> bool:
        """Whether its scales change from one step of the 16-bit instruction to the next, within the 8-bit one's."""
        return self.block_k % TUNED_BLOCK_K == FINE_BLOCK_K

    @property
    def has_fine_scales(self) -> bool:
        """See include/ck_bquant/tile/fine_scales.hpp."""
        return (self.block_k, self.block_rows) == (FINE_BLOCK_K, 1) and self.element.scales_exactly(self.scale_dtype)


def tries_whole_scales(a: QuantizedType | torch.dtype, b: QuantizedType) -> bool:
    """See include/ck_bquant/numeric/whole_scales.hpp. Only the kernel finds out whether they are."""
    has_its_codes = b.element.name in ("int4", "pk_int4") and not b.has_zeros
    has_its_scales = b.scale_dtype == torch.float8_e4m3fn and b.has_outer_scales and b.block_k != WHOLE_AXIS
    has_its_tokens = isinstance(a, QuantizedType) and (a.element.name, a.block_k) == ("int8", WHOLE_AXIS)
    return has_its_codes and has_its_scales and has_its_tokens


@dataclass(frozen=True)
class KernelProblem:
    """The part of a Problem that is compiled into a kernel."""

    a: torch.dtype | QuantizedType
    a_layout: Layout
    b: QuantizedType
    b_layout: Layout
    bias_dtype: torch.dtype
    out_dtype: torch.dtype
    aligned_out_rows: bool
    a_quant: Scheme | None = None
    activation: Activation | None = None
    out_quant: Scheme | None = None
    is_grouped: bool = False
    transposed: bool = False
    exact_weights: bool = False
    may_overflow_int32: bool = False
    """Whether K is too long for one sum of int8 products."""
    has_windowed_scales: bool = False

    @staticmethod
    def of(problem: Problem) -> KernelProblem:
        out = problem.out
        item = 1 if problem.out_quant else out.dtype.itemsize
        aligned = all(count * item % ALIGNMENT == 0 for count in (out.strides[0], problem.out_columns))
        return KernelProblem(
            a=QuantizedType.of(problem.a, -1) if isinstance(problem.a, Quantized) else problem.a.dtype,
            a_layout=_a_layout(problem),
            b=QuantizedType.of(problem.b, -2),
            b_layout=_b_layout(problem.b),
            bias_dtype=(problem.bias or out).dtype,
            out_dtype=out.dtype,
            aligned_out_rows=out.aligned and out.strides[1] == 1 and aligned,
            a_quant=problem.a_quant,
            activation=problem.activation,
            out_quant=problem.out_quant,
            is_grouped=problem.offsets is not None,
            transposed=problem.transposed,
            may_overflow_int32=problem.k > LONGEST_INT32_RUN,
            exact_weights=not problem.may_round_an_operand,
            has_windowed_scales=problem.has_windowed_scales,
        )

    @property
    def token_bytes(self) -> int:
        """Of one element of A in memory."""
        return 1 if isinstance(self.a, QuantizedType) else self.a.itemsize

    @property
    def has_token_scales(self) -> bool:
        return isinstance(self.a, QuantizedType) or self.a_quant is not None

    @property
    def multiplies_int8(self) -> bool:
        """Whether the integer instruction can take both operands' codes."""
        a = self.a.element.name if isinstance(self.a, QuantizedType) else self.a_quant and self.a_quant.element
        return a == "int8" and self.b.fits_int8

    @property
    def needs_pair_scales(self) -> bool:
        """Whether they change within a run, and a band of rows shares them; see tile/pair_scales.hpp."""
        has_runs = self.b.block_k % TUNED_BLOCK_K == 0 and self.b_layout is not Layout.shuffled_across
        return not has_runs and self.b.block_rows % SLAB_ROWS == 0 and self.halves == 1

    @property
    def has_pair_scales(self) -> bool:
        may_round = (self.a == torch.bfloat16 or self.has_windowed_scales) and not (self.a_quant or self.exact_weights)
        return self.needs_pair_scales and may_round

    @property
    def needs_normal_codes(self) -> bool:
        """On an FP8 instruction, subnormal codes keep the promise for a bf16 result, but not the tighter one."""
        has_fp8_tokens = self.has_token_scales and not self.multiplies_int8
        return has_fp8_tokens and self.b.element.is_integer and (self.out_dtype != torch.bfloat16 or self.exact_weights)

    @property
    def row_scale_bytes(self) -> int:
        """A row's scale and zero, widened to 32 bits; a fine scale to 16."""
        return 8 if self.b.has_zeros else 2 if self.b.has_fine_scales else 4

    @property
    def halves(self) -> int:
        """How many parts of B a tile takes its rows from."""
        return 2 if self.activation and self.activation.gate == "halves" and not self.transposed else 1

    @property
    def token_halves(self) -> int:
        """The same of A, which has the gate if the operands have traded places."""
        return self.rows_per_output if self.transposed else 1

    @property
    def rows_per_output(self) -> int:
        return 2 if self.activation and self.activation.is_gated else 1

    @property
    def token_block_k(self) -> int:
        """WHOLE_AXIS also where tokens have no scales."""
        if isinstance(self.a, QuantizedType):
            return self.a.block_k
        return max(self.a_quant.block[1], WHOLE_AXIS) if self.a_quant else WHOLE_AXIS

    def scale_run(self, tile_k: int) -> int:
        """The longest run of K, within aligned tiles, over which no scale changes."""
        return math.gcd(tile_k, self.b.block_k, self.token_block_k)


@dataclass(frozen=True)
class Sizes:
    m: int
    n: int
    """All the rows of B, whether or not a gate halves them."""
    k: int
    groups: int = 1
    idle_rows: int = 0
    """More rows, past the last group, for which there is nothing to compute."""

    @staticmethod
    def of(problem: Problem) -> Sizes:
        return Sizes(problem.m, problem.n, problem.k, problem.groups)

    def likely(self, share: float) -> Sizes:
        """If only that share of the rows lies in a group."""
        m = math.ceil(self.m * share)
        return replace(self, m=m, idle_rows=self.m - m)

    @property
    def active_groups(self) -> float:
        """How many groups have rows, if rows fall into them at random."""
        return self.groups * (1 - (1 - 1 / self.groups) ** self.m)

    def likely_m_tiles(self, tile_m: int) -> float:
        if self.groups == 1:
            return ceil_div(self.m, tile_m)
        # A group needs another tile for each multiple of tile_m that it exceeds. Its size is taken to be normal, and
        # somewhat more spread than chance alone would make it.
        mean = self.m / self.groups
        spread = math.sqrt(2 * mean) + 0.05 * mean
        if spread > tile_m:
            return self.m / tile_m + self.active_groups / 2
        certain = max(0, int((mean - 4 * spread) / tile_m))
        chances = (
            math.erfc((i * tile_m + 0.5 - mean) / spread / math.sqrt(2)) / 2 for i in range(certain + 1, certain + 10)
        )
        return self.active_groups + self.groups * (certain + sum(chances))


@dataclass(frozen=True)
class ByteMatrix:
    """An operand whose rows are contiguous and start on 16 bytes, as asynchronous copies need; or a stack of them."""

    rows: int
    row_bytes: int
    pitch: int
    matrices: int = 1
    matrix_pitch: int = ALIGNMENT


def a_matrix(problem: Problem) -> ByteMatrix | None:
    a, step = problem.a_data, 1 if _a_layout(problem) is Layout.along_k else -1
    return _byte_matrix((problem.m, problem.k)[::step], a.strides[::step], a.dtype.itemsize, a.aligned)


def b_matrix(b: Quantized) -> ByteMatrix | None:
    *stack, k, n = b.shape
    if b.element.is_squeezed and not b.shuffle:
        return None
    bytes_for, strides = b.element.bytes_for, b.data.strides[-2:]
    match _b_layout(b):
        case Layout.along_k:
            shape, strides = (n, bytes_for(k)), strides[::-1]
        case Layout.across_k:
            shape = (k, bytes_for(n))
        case layout:
            rows, length = (n, k) if layout is Layout.shuffled else (k, n)
            shape = (ceil_div(rows, SLAB_ROWS), bytes_for(round_up(length, UNIT_K) * SLAB_ROWS))
    matrix = _byte_matrix(shape, strides, 1, b.data.aligned)
    if matrix is None or math.prod(stack) == 1:
        return matrix
    pitch = b.data.strides[0]
    return replace(matrix, matrices=stack[0], matrix_pitch=pitch) if pitch and pitch % ALIGNMENT == 0 else None


def _byte_matrix(shape: tuple[int, ...], strides: tuple[int, ...], item: int, aligned: bool) -> ByteMatrix | None:
    rows, row_bytes = shape[0], shape[1] * item
    pitch = strides[0] * item if rows > 1 else round_up(row_bytes, ALIGNMENT)
    usable = aligned and (strides[1] == 1 or shape[1] == 1) and pitch % ALIGNMENT == 0 and pitch >= row_bytes
    return ByteMatrix(rows, row_bytes, pitch) if usable else None


def _a_layout(problem: Problem) -> Layout:
    if isinstance(problem.a, Quantized) and problem.a.element.shares_bytes:
        return _packed_layout(problem.a, -1)
    row_stride, k_stride = problem.a_data.strides
    return Layout.across_k if row_stride == 1 and k_stride != 1 and problem.m > 1 else Layout.along_k


def _b_layout(b: Quantized) -> Layout:
    if b.shuffle or b.element.shares_bytes:
        return _packed_layout(b, -2)
    k_stride, n_stride = b.data.strides[-2:]
    return Layout.across_k if n_stride == 1 and k_stride != 1 else Layout.along_k


def _packed_layout(operand: Quantized, k_axis: int) -> Layout:
    if operand.shuffle:
        return Layout.shuffled if operand.packed_axis == k_axis else Layout.shuffled_across
    return Layout.along_k if operand.packed_axis == k_axis else Layout.across_k
