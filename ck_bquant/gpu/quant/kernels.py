"""Picks the kernel for each operation."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from ck_bquant.formats import ACTIVATION_DTYPES, ELEMENTS, FLOAT_DTYPES
from ck_bquant.formats.descriptions import Array, Quantized, Strided
from ck_bquant.formats.packing import grid_shape
from ck_bquant.gpu.quant.bands import append_in_bands, is_row_wise, is_tall
from ck_bquant.gpu.quant.launches import Job, Operand, Reading, grid_type, is_column_major, parts_of
from ck_bquant.gpu.quant.outer_scaled import append_outer_scale, append_outer_scaled
from ck_bquant.gpu.quant.rows import append_rows, in_one_pass
from ck_bquant.gpu.quant.tiling import BLOCK_SIDES, PIECE, span_policy, transposing_policy, whole_row_policy
from ck_bquant.gpu.sizes import bucket_of
from ck_bquant.gpu.target import Target
from ck_bquant.plan.launches import Buffer, Plan
from ck_bquant.plan.quantize_config import QuantizeConfig
from ck_bquant.scheme import Scheme, described_result, described_under
from ck_bquant.tensor_ops.encoding import scales_to_keep

_MAX_ROWS = 1 << 30  # kernels count rows and thread blocks in 32 bits
_GATHERING_SPANS = 4
_DEFAULT = QuantizeConfig()
# Up to this many values, a GEMM waits for one thread's chain of instructions rather than for memory.
_FEW_VALUES, _FOR_FEW_VALUES = 1 << 21, QuantizeConfig(threads=512, pieces=1)
_FOR_MANY_INSTRUCTIONS = QuantizeConfig(threads=128, pieces=4)
_FOR_TWO_PASSES = QuantizeConfig(threads=128, pieces=8)
_FIRST_NORM_REGISTERS = 64
_FOR_COPIES = QuantizeConfig(threads=64, pieces=1)  # a larger block would be mostly idle on a few short columns


@dataclass(frozen=True)
class QuantKernels:
    """The methods are Backend's. One that has no kernel for its arguments appends nothing, and returns None."""

    plan: Plan
    device: torch.device
    target: Target

    def quantize(
        self,
        x: Buffer[Array],
        scheme: Scheme,
        config: QuantizeConfig | None,
        scales: Buffer[Array] | None,
        offsets: Buffer[Array] | None,
    ) -> Buffer[Quantized] | None:
        if scheme.outer_scale:
            return None if offsets else self._under_outer_scale(x, scheme, config or _before_a_gemm(x, scheme), scales)
        if scales:
            return None if offsets else self._encode(x, scheme, config, scales)
        scheme = _with_scale_dtype(scheme, x)
        if offsets or scheme.block[0] in BLOCK_SIDES or (is_column_major(x.holds) and is_row_wise(scheme)):
            results = self._in_bands(x, (scheme,), config or _DEFAULT, offsets)
            return results[0] if results else None
        if not (job := _row_job(x, scheme, config or _before_a_gemm(x, scheme))):
            return None
        out = self._codes(scheme, x.holds.shape)
        append_rows(self.plan, job.adding(**parts_of(out)), scheme, scheme.element, self.target)
        return out

    def quantize_both(
        self, x: Buffer[Array], scheme: Scheme, config: QuantizeConfig, offsets: Buffer[Array] | None
    ) -> list[Buffer[Quantized]] | None:
        scheme = _with_scale_dtype(scheme, x)
        return self._in_bands(x, (scheme, replace(scheme, block=scheme.block[::-1])), config, offsets) or None

    def round_trip(self, x: Buffer[Array], scheme: Scheme, dtype: torch.dtype) -> Buffer[Array] | None:
        scheme, config = _with_scale_dtype(scheme, x), _before_a_gemm(x, scheme)
        if dtype in ACTIVATION_DTYPES and scheme.outer_scale:
            return self._under_outer_scale(x, scheme, config, None, Array.row_major(x.holds.shape, dtype))
        if dtype not in ACTIVATION_DTYPES or not (job := _row_job(x, scheme, config)):
            return None
        out = self.plan.allocate("values", Array.row_major(x.holds.shape, dtype))
        append_rows(self.plan, job.adding(out=Operand.of(out)), scheme, FLOAT_DTYPES[dtype], self.target)
        return out

    def rms_norm(
        self,
        x: Buffer[Array],
        weight: Buffer[Array],
        residual: Buffer[Array] | None,
        scheme: Scheme | None,
        eps: float,
        config: QuantizeConfig,
    ) -> tuple[Buffer[Any], Buffer[Array]] | None:
        shape, dtype, adds = x.holds.shape, x.holds.dtype, residual is not None
        scheme = scheme and _with_scale_dtype(scheme, x)
        wide = (
            scheme
            if scheme and not (has_row_quantizer(scheme) or (scheme.has_whole_scales and is_row_wise(scheme)))
            else None
        )
        if not fits_kernels(shape) or (wide and not _has_second_pass(wide)):
            return None
        config = _FOR_FEW_VALUES if config == _DEFAULT and _has_few_values(shape) else config
        # Besides the inputs, a lane keeps the values as floats across the sum of their squares.
        held_bytes = dtype.itemsize * (1 + adds) + weight.holds.dtype.itemsize + 2
        is_heavy = scheme and config == _DEFAULT and (wide or not ELEMENTS[scheme.element].has_nan)
        configs = (_FOR_MANY_INSTRUCTIONS, config) if is_heavy else (config,)
        policies = (whole_row_policy(shape[-1], scheme.block[1] if scheme else 1, held_bytes, each) for each in configs)
        if not (policy := next(filter(None, policies), None)):
            return None
        dense, total = Array.row_major(shape, dtype), x
        operands = {"x": self._along_rows(x), "weight": Operand.of(weight)}
        if residual:
            total = self.plan.allocate("sum", dense)
            operands |= {"residual": self._along_rows(residual), "sum": Operand.of(total)}
        job = Job(shape, operands, policy, config, Reading.normed, eps)
        if wide:
            return self._normed_twice(job, wide), total
        out: Buffer[Any] = self._codes(scheme, shape) if scheme else self.plan.allocate("norm", dense)
        job = job.adding(**parts_of(out) if scheme else {"out": Operand.of(out)})
        self.plan.launches.append(in_one_pass(job, scheme, scheme.element if scheme else None))
        return out, total

    def gather(
        self, x: Buffer[Array], order: Buffer[Array], scheme: Scheme | None, dtype: torch.dtype | None
    ) -> Buffer[Any] | None:
        shape, scheme = x.holds.shape, scheme and _with_scale_dtype(scheme, x)
        if not fits_kernels(shape) or (scheme and not has_row_quantizer(scheme)):
            return None
        config = _FOR_FEW_VALUES if _has_few_values(shape) else _DEFAULT
        if not (
            policy := whole_row_policy(shape[-1], scheme.block[1] if scheme else 1, x.holds.dtype.itemsize, config)
        ):
            return None
        if _has_few_values(shape) and policy.lanes >= 256 and not (scheme and scheme.block[1] == -1):
            # The time is that of one multiprocessor's scattered reads, so several share a row.
            lanes = policy.lanes // _GATHERING_SPANS
            policy = replace(policy, threads=lanes, lanes=lanes) if policy.pieces <= 4 else policy
        job = Job(shape, {"x": Operand.of(x), "weight": Operand.of(order)}, policy, config, Reading.gathered)
        if job.staging_bytes > self.target.shared_bytes_per_block(1):
            return None
        if scheme and not dtype:
            codes = self._codes(scheme, shape)
            self.plan.launches.append(in_one_pass(job.adding(**parts_of(codes)), scheme, scheme.element))
            return codes
        out = self.plan.allocate("gathered a", Array.row_major(shape, dtype or x.holds.dtype))
        self.plan.launches.append(in_one_pass(job.adding(out=Operand.of(out)), scheme, FLOAT_DTYPES[out.holds.dtype]))
        return out

    def scatter(self, x: Buffer[Array], order: Buffer[Array]) -> Buffer[Array] | None:
        shape, dtype = x.holds.shape, x.holds.dtype
        config = _FOR_FEW_VALUES if _has_few_values(shape) else _DEFAULT
        if not (fits_kernels(shape) and (policy := whole_row_policy(shape[-1], 1, dtype.itemsize + 2, config))):
            return None
        job = Job(shape, {"x": Operand.of(x), "weight": Operand.of(order)}, policy, config, Reading.scattered)
        if job.staging_bytes > self.target.shared_bytes_per_block(1):
            return None
        out = self.plan.allocate("scattered", Array.row_major(shape, dtype))
        self.plan.launches.append(
            job.adding(out=Operand.of(out)).over_rows("quantize_rows", f"StoreRows<{job.source}>")
        )
        return out

    def dequantize(self, x: Buffer[Quantized], dtype: torch.dtype) -> Buffer[Array] | None:
        """The result is contiguous along the axis that the codes are."""
        q, swaps = x.holds, x.holds.packed_axis == -2
        if q.element.mantissa_bits is None or q.shuffle or q.outer_scales or dtype not in ACTIVATION_DTYPES:
            return None
        stored = q.transposed if swaps else q
        if stored.data.strides[-1] != 1 or not fits_kernels(stored.shape):
            return None  # torch keeps the layout, and so reads it well
        rows = Strided.row_major(stored.shape, dtype)
        out = self.plan.allocate("values", (rows.transposed() if swaps else rows).shaped(*q.shape))
        codes = Buffer(x.name, stored)
        operands = {"x": Operand.of(codes), "scales": Operand.of(codes, "scales"), "out": Operand(rows, out.address())}
        job = Job(
            stored.shape, operands, span_policy(stored.shape[-1], 1, _DEFAULT), _DEFAULT, x_element=q.element.name
        )
        self._apply_scales(job, FLOAT_DTYPES[dtype], stored.block)
        return out

    def cast(self, x: Buffer[Array], dtype: torch.dtype, rule: str) -> Buffer[Array]:
        out, row = self.plan.allocate("out", Array.row_major(x.holds.shape, dtype)), (1, math.prod(x.holds.shape))
        operands = {
            "x": Operand(replace(x.holds.layout, strides=(0, 1)), x.address()),
            "out": Operand(Strided.row_major(row, dtype), out.address()),
        }
        # One policy for every size, so that a new size compiles nothing.
        job = Job(row, operands, span_policy(2**31, 1, _DEFAULT), _DEFAULT)
        step = f"Cast<{FLOAT_DTYPES[x.holds.dtype]}, {FLOAT_DTYPES[dtype]}, aligned, CastRule::{rule}>"
        self.plan.launches.append(job.over_rows("elementwise", step))
        return out

    def align_rows(self, x: Buffer[Array], holds: Array) -> Buffer[Array] | None:
        """Unlike torch's copy, it lets the next kernel start early."""
        if not _has_few_values(holds.shape) or holds.dtype.itemsize != 2:  # a piece must fit a row's padding
            return None
        out = self.plan.allocate("aligned a", holds)
        # Where columns are contiguous, a wave takes 16 rows, so that each of its loads meets few cache lines.
        policy = span_policy(2 * PIECE if x.holds.layout.strides[0] == 1 else holds.shape[1], 1, _FOR_COPIES)
        job = Job(holds.shape, {"x": Operand.of(x), "out": Operand.of(out)}, policy, _FOR_COPIES)
        self.plan.launches.append(job.over_rows("elementwise", f"Copy<{FLOAT_DTYPES[holds.dtype]}, aligned>"))
        return out

    def scale_columns(self, x: Buffer[Array], b: Buffer[Quantized], dtype: torch.dtype) -> Buffer[Array] | None:
        if not fits_kernels(shape := x.holds.shape):
            return None
        out = self.plan.allocate("scaled a", Array.row_major(shape, dtype))
        scales = Operand(b.holds.parts["outer_scales"].layout.transposed(), b.address("outer_scales"))
        job = _span_job(x, 1, _FOR_FEW_VALUES if _has_few_values(shape) else _DEFAULT)
        self._apply_scales(job.adding(scales=scales, out=Operand.of(out)), FLOAT_DTYPES[dtype], (-1, 1))
        return out

    def split_rows(self, x: Buffer[Array], holds: Array) -> Buffer[Array]:
        out, shape = self.plan.allocate("split a", holds), x.holds.shape
        pairs = Operand(Strided(holds.dtype, (2 * holds.layout.strides[0], 1)), out.address())
        config = _FOR_FEW_VALUES if _has_few_values(shape) else _DEFAULT
        job = Job(shape, {"x": Operand.of(x), "out": pairs}, span_policy(shape[-1], 1, config), config)
        self.plan.launches.append(job.over_rows("split_rows", f"SplitRows<{job.x_type}, aligned>"))
        return out

    def _codes(self, scheme: Scheme, shape: tuple[int, ...]) -> Buffer[Quantized]:
        return self.plan.allocate("codes", described_result(scheme, shape, torch.float32, self.device))

    def _normed_twice(self, first: Job, scheme: Scheme) -> Buffer[Quantized]:
        """For scales that span rows. Reading the input again costs less than writing the norm and reading that."""
        shape, given = first.shape, first.operands
        factors = Operand.of(self.plan.allocate("row factors", Array.row_major((*shape[:-1], 1), torch.float32)))
        first, config = first.adding(row_factors=factors), _for_scheme(first.config, scheme, first.shape)
        held_bytes = sum(given[name].layout.dtype.itemsize for name in ("x", "residual", "weight") if name in given)
        if first.is_aligned and held_bytes * first.policy.pieces * PIECE <= 2 * _FIRST_NORM_REGISTERS:  # half of them
            first = replace(first, policy=first.policy.within(_FIRST_NORM_REGISTERS))
        inputs = {"x": given.get("sum", given["x"]), "weight": given["weight"], "row_factors": factors}
        second = Job(shape, inputs, span_policy(shape[-1], scheme.block[1], config), config, Reading.renormed)
        if scheme.outer_scale:
            holds = described_result(scheme, shape, torch.float32, self.device)
            outer = append_outer_scale(self.plan, first, scheme, self.target)
            return append_outer_scaled(self.plan, second, scheme, holds, outer)
        if is_tall(scheme):
            self.plan.launches.append(first.over_rows("quantize_rows", f"ReadRows<{first.source}>"))
            return append_in_bands(self.plan, replace(second, config=_DEFAULT), (scheme,), None, self.device)[0]
        out = self._codes(scheme, shape)
        append_rows(self.plan, second.adding(**parts_of(out)), scheme, scheme.element, self.target, first)
        return out

    def _along_rows(self, x: Buffer[Array]) -> Operand:
        """For a kernel whose tiles hold whole rows, and which would use little of each line of a column-major input."""
        if not (job := _span_job(x, 1, _DEFAULT)).transposes:
            return Operand.of(x)
        out = Operand.of(self.plan.allocate("rows", Array.row_major(x.holds.shape, x.holds.dtype)))
        self.plan.launches.append(job.adding(out=out).over_rows("quantize_rows", f"StoreRows<{job.source}>"))
        return out

    def _in_bands(
        self, x: Buffer[Array], schemes: tuple[Scheme, ...], config: QuantizeConfig, offsets: Buffer[Array] | None
    ) -> list[Buffer[Quantized]]:
        if not fits_kernels(x.holds.shape):
            return []
        transposes = is_column_major(x.holds) and not offsets and config.pieces in (None, PIECE)
        job = replace(_span_job(x, 1, config), reading=Reading.transposed if transposes else Reading.plain)
        return append_in_bands(self.plan, job, schemes, offsets, self.device)

    def _under_outer_scale(
        self,
        x: Buffer[Array],
        scheme: Scheme,
        config: QuantizeConfig,
        given: Buffer[Array] | None,
        values: Array | None = None,
    ) -> Buffer[Any] | None:
        shape = x.holds.shape
        if scheme.has_whole_scales:
            return (
                None
                if given
                else self._with_whole_scales(x, scheme, _for_scheme(config, scheme, x.holds.shape), values)
            )
        if not (_has_second_pass(scheme) and fits_kernels(shape)) or (given and given.holds.dtype != torch.float32):
            return None
        holds: Any = values or described_under(
            scheme, shape, x.holds.dtype, self.device, given.holds if given else None
        )
        job = _span_job(x, scheme.block[1], _for_scheme(config, scheme, shape))
        outer = given or append_outer_scale(self.plan, job, scheme, self.target)
        return append_outer_scaled(self.plan, job, scheme, holds, outer)

    def _with_whole_scales(
        self, x: Buffer[Array], scheme: Scheme, config: QuantizeConfig, values: Array | None
    ) -> Buffer[Any] | None:
        shape, item = x.holds.shape, x.holds.dtype.itemsize
        if not (fits_kernels(shape) and is_row_wise(scheme)):
            return None
        job = _span_job(x, scheme.block[1], config)
        if not job.transposes:
            if not (policy := whole_row_policy(shape[-1], scheme.block[1], item, config)):
                return None
            job = replace(job, policy=policy)
        out: Buffer[Any] = self.plan.allocate("values", values) if values else self._codes(scheme, shape)
        job = job.adding(**{"out": Operand.of(out)} if values else parts_of(out))
        append_rows(self.plan, job, scheme, FLOAT_DTYPES[values.dtype] if values else scheme.element, self.target)
        return out

    def _encode(
        self, x: Buffer[Array], scheme: Scheme, config: QuantizeConfig | None, scales: Buffer[Array]
    ) -> Buffer[Quantized] | None:
        element, shape, dtype = ELEMENTS[scheme.element], x.holds.shape, scales.holds.dtype
        if not fits_kernels(shape) or scheme.zero_point:
            return None
        layout = scales.holds.layout if scales.holds.shape else Strided(dtype, (0,) * len(shape))
        if not element.has_nan:
            # The scales must say which blocks are not finite. A GEMM is best served by one for each token.
            block = (1, -1) if config is None and not scales.holds.shape else scheme.block
            marked = Scheme(scheme.element, block, dtype)
            if job := _row_job(x, marked, config or _before_a_gemm(x, marked)):
                codes = self._codes(marked, shape)
                given = Operand(layout, scales.address())
                append_rows(
                    self.plan, job.adding(**parts_of(codes), given_scales=given), marked, scheme.element, self.target
                )
                return codes
        # Where only a GEMM reads them, they can stay where they are, and one value can stand for the grid.
        if config or not element.has_nan:
            grid = Array.row_major(grid_shape(shape, scheme.block), dtype)

            def keep(x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
                return scales_to_keep(x.view(shape), scheme, scales.expand(grid.shape))

            scales, layout = self.plan.compute("scales", grid, keep, x, scales), grid.layout
        holds = replace(described_result(scheme, shape, dtype, self.device), scales=layout).interned()
        out = self.plan.allocate("codes", holds, scales=scales)
        self._apply_scales(_span_job(x, 1, config or _DEFAULT).adding(**parts_of(out)), scheme.element, scheme.block)
        return out

    def _apply_scales(self, job: Job, out_type: str, block: tuple[int, int]) -> None:
        step = f"ApplyScales<{job.source}, {out_type}, {grid_type(job.operands['scales'].layout.dtype, block)}>"
        self.plan.launches.append(job.over_rows("elementwise", step))


def fits_kernels(shape: tuple[int, ...]) -> bool:
    return 0 not in shape and math.prod(shape[:-1]) < _MAX_ROWS


def has_row_quantizer(scheme: Scheme) -> bool:
    return not scheme.outer_scale and scheme.block[0] == 1 and scheme.block[1] in (-1, *BLOCK_SIDES)


def _has_second_pass(scheme: Scheme) -> bool:
    """For scales that span rows."""
    if scheme.outer_scale:
        return is_row_wise(scheme) and not ELEMENTS[scheme.element].takes_zeros
    return is_tall(scheme) or scheme.block == (-1, -1)


def _span_job(x: Buffer[Array], block_columns: int, config: QuantizeConfig) -> Job:
    """For tiles that may split a row."""
    shape = x.holds.shape
    transposes = is_column_major(x.holds) and not _has_few_values(shape)
    policy = (
        transposing_policy(block_columns, x.holds.dtype.itemsize)
        if transposes
        else span_policy(shape[-1], block_columns, config)
    )
    return Job(shape, {"x": Operand.of(x)}, policy, config, Reading.transposed if transposes else Reading.plain)


def _row_job(x: Buffer[Array], scheme: Scheme, config: QuantizeConfig) -> Job | None:
    """For blocks within a row, or of a whole matrix."""
    shape, is_whole = x.holds.shape, scheme.block == (-1, -1)
    if not fits_kernels(shape) or not (has_row_quantizer(scheme) or is_whole):
        return None
    config = _for_scheme(config, scheme, shape)
    job = _span_job(x, scheme.block[1], config)
    if scheme.block != (1, -1) or job.transposes:
        return job
    # A row too wide for registers takes two passes.
    return replace(job, policy=whole_row_policy(shape[-1], 1, x.holds.dtype.itemsize, config) or job.policy)


def _for_scheme(config: QuantizeConfig, scheme: Scheme, shape: tuple[int, ...]) -> QuantizeConfig:
    """Where a value takes many instructions, more pieces share those that find a lane's place and its scale."""
    if config.threads or config.pieces:
        return config
    if scheme.static_block == (-1, -1) and not _has_few_values(shape):
        return replace(_FOR_TWO_PASSES, raster=config.raster)
    is_light = ELEMENTS[scheme.element].mantissa_bits and not scheme.outer_scale
    return config if is_light else replace(_FOR_MANY_INSTRUCTIONS, raster=config.raster)


def _has_few_values(shape: tuple[int, ...]) -> bool:
    return bucket_of(max(math.prod(shape[:-1]), 1)) * shape[-1] <= _FEW_VALUES


def _before_a_gemm(x: Buffer[Array], scheme: Scheme) -> QuantizeConfig:
    return _FOR_FEW_VALUES if _has_few_values(x.holds.shape) and scheme.block[1] > 0 else _DEFAULT


def _with_scale_dtype(scheme: Scheme, x: Buffer[Array]) -> Scheme:
    return scheme if scheme.scale_dtype else replace(scheme, scale_dtype=x.holds.dtype)
