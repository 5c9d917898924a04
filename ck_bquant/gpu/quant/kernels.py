"""Picks, compiles and binds the kernel for each operation."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from ck_bquant.encoding import scales_to_keep
from ck_bquant.formats import ACTIVATION_DTYPES, ELEMENTS, FLOAT_DTYPES
from ck_bquant.gpu.backend import Machine
from ck_bquant.gpu.cxx_types import scheme_type
from ck_bquant.gpu.launch import Launch
from ck_bquant.gpu.outputs import SCRATCH_ALIGNMENT, QuantizedOutput, ScratchWriter
from ck_bquant.gpu.planner import bucket_of
from ck_bquant.gpu.quant.launches import Job, grid_type
from ck_bquant.gpu.quant.tiling import BLOCK_SIDES, PIECE, band_policy, span_policy, whole_row_policy
from ck_bquant.groups import padded_rows
from ck_bquant.packing import aligned_pitch, ceil_div, round_up
from ck_bquant.problem import Quantized, Strided
from ck_bquant.quantize_config import QuantizeConfig
from ck_bquant.scheme import E8M0, Scheme
from ck_bquant.steps import Rounding
from ck_bquant.tensor import QuantTensor

_FP8_ELEMENTS = tuple(name for name, element in ELEMENTS.items() if element.is_fp8)
_FLOAT_ELEMENTS = (*_FP8_ELEMENTS, "e2m1")
_ROW_GROUP_BAND = 32  # any height serves row-wise blocks
_PARTIALS_PER_MULTIPROCESSOR = 8
_DEFAULT = QuantizeConfig()
# Up to this many values, a GEMM waits for one thread's chain of instructions rather than for memory.
_FEW_VALUES, _FOR_FEW_VALUES = 1 << 21, QuantizeConfig(threads=512, pieces=1)
_FOR_COPIES = QuantizeConfig(threads=64, pieces=1)  # a larger block would be mostly idle on a few short columns


@dataclass(frozen=True)
class _TwoPasses:
    """Takes the pointers of the operands. The first pass leaves partial maxima for the second."""

    first: Callable[..., None]
    second: Callable[..., None]
    partials_bytes: int
    device: torch.device

    def __call__(self, *pointers: int) -> None:
        partials = torch.empty(self.partials_bytes, dtype=torch.uint8, device=self.device)
        self.first(partials.data_ptr(), *pointers)
        self.second(partials.data_ptr(), *pointers)

    def with_partials_at(self, offset: int) -> Callable[..., None]:
        """For a caller that has room for them this many bytes into its output."""
        first, second = self.first, self.second

        def start(x: int, out: int, *scales: int) -> None:
            first(out + offset, x, out, *scales)
            second(out + offset, x, out, *scales)

        return start


@dataclass(frozen=True)
class QuantKernels:
    """Each method takes checked arguments that are not empty, and returns None if no kernel serves them.

    Otherwise it returns a function of the same tensors, or of others laid out like them.
    """

    machine: Machine
    device: torch.device

    def quantize(
        self,
        x: torch.Tensor,
        scales: torch.Tensor | None,
        offsets: torch.Tensor | None,
        scheme: Scheme,
        config: QuantizeConfig,
    ) -> Callable[..., QuantTensor] | None:
        if scales is not None:
            return self._encode(x, scales, scheme, config) if offsets is None else None
        scheme = _with_scale_dtype(scheme, x)
        if offsets is not None or scheme.block[0] in BLOCK_SIDES:
            in_bands = self.quantize_in_bands(x, offsets, (scheme,), config)
            return None if in_bands is None else lambda x, scales, offsets: in_bands(x, offsets)[0]

        output = QuantizedOutput(x.shape, scheme, self.device)
        start = self._quantize_plain_rows(x.shape, Strided.of(x), scheme, output, config)
        if start is None:
            return None

        def run(x: torch.Tensor, scales: None, offsets: None) -> QuantTensor:
            result = output.allocate(x)
            start(x.data_ptr(), result.data.data_ptr(), result.scales.data_ptr())
            return result

        return run

    def quantize_in_bands(
        self, x: torch.Tensor, offsets: torch.Tensor | None, schemes: tuple[Scheme, ...], config: QuantizeConfig
    ) -> Callable[..., tuple[QuantTensor, ...]] | None:
        """One result for each scheme: at most one with row-wise blocks, and one with taller blocks."""
        schemes = tuple(_with_scale_dtype(scheme, x) for scheme in schemes)
        row_wise = next((each for each in schemes if each.block[0] == 1 and each.block[1] in BLOCK_SIDES), None)
        tall = next(
            (each for each in schemes if each.block[0] in BLOCK_SIDES and each.block[1] in (1, *BLOCK_SIDES)), None
        )
        if len({row_wise, tall} - {None}) != len(schemes) or not all(map(_has_quantizer, schemes)):
            return None

        band_rows = tall.block[0] if tall else _ROW_GROUP_BAND
        groups = 0 if offsets is None else len(offsets)
        rows = padded_rows(len(x), groups, band_rows) if groups else x.shape[-2]
        operands = {"x": Strided.of(x), "offsets": Strided.of(x if offsets is None else offsets)}
        outputs = []
        for scheme in schemes:
            prefix, shape = ("band_", (*x.shape[:-2], rows, x.shape[-1])) if scheme is tall else ("", x.shape)
            outputs.append(QuantizedOutput(shape, scheme, self.device))
            operands |= {f"{prefix}out": outputs[-1].data, f"{prefix}scales": outputs[-1].scales}
        job = Job(x.shape, operands, band_policy(band_rows, max(each.block[1] for each in schemes), config), config)
        bands_type = f"{'Grouped' if groups else 'Even'}Bands<{band_rows}>"
        start = self._bind(
            job.over_bands(bands_type, ceil_div(rows, band_rows), (row_wise, tall), band_out_rows=rows, groups=groups)
        )

        def run(x: torch.Tensor, offsets: torch.Tensor | None) -> tuple[QuantTensor, ...]:
            results = tuple(output.allocate(x) for output in outputs)
            pointers = (part.data_ptr() for result in results for part in (result.data, result.scales))
            start(x.data_ptr(), 0 if offsets is None else offsets.data_ptr(), *pointers)
            return results

        return run

    def round_trip(
        self, x: torch.Tensor, scheme: Scheme, dtype: torch.dtype
    ) -> Callable[[torch.Tensor], torch.Tensor] | None:
        if dtype not in ACTIVATION_DTYPES:
            return None
        shape = tuple(x.shape)
        start = self._round_trip_plain_rows(shape, Strided.of(x), scheme, dtype, _DEFAULT)
        return None if start is None else _filling(shape, dtype, start)

    def scratch_writer(self, rounding: Rounding) -> ScratchWriter | None:
        problem, dtype = rounding.problem, rounding.widened_to
        x, shape = problem.a_data, (problem.m, problem.k)
        is_short = bucket_of(problem.m) * problem.k <= _FEW_VALUES
        if not problem.a_quant:
            return self._row_aligner(shape, x) if is_short else None
        config = _FOR_FEW_VALUES if is_short and problem.a_quant.block[1] > 0 else _DEFAULT
        if dtype:
            start = self._round_trip_plain_rows(shape, x, problem.a_quant, dtype, config)
            offset, size = 0, math.prod(shape) * dtype.itemsize
        else:
            scheme = _with_scale_dtype(problem.a_quant, x)
            output = QuantizedOutput(shape, scheme, self.device)
            start = self._quantize_plain_rows(shape, x, scheme, output, config)
            offset = round_up(output.data_bytes, SCRATCH_ALIGNMENT)
            size = offset + output.scales_bytes
        if isinstance(start, _TwoPasses):
            partials = round_up(size, SCRATCH_ALIGNMENT)
            size = partials + start.partials_bytes
            start = start.with_partials_at(partials)
        return None if start is None else ScratchWriter(start, ceil_div(size, x.dtype.itemsize), offset)

    def with_one_scale(
        self, shape: tuple[int, int], x: Strided, scheme: Scheme
    ) -> Callable[[torch.Tensor, torch.Tensor], QuantTensor] | None:
        """The function takes x and one fp32 value. That stands for a whole grid, so the result is for kernels only."""
        if scheme.element not in _FP8_ELEMENTS:
            return None  # other codes cannot say NaN, so their blocks need scales of their own
        output = QuantizedOutput(shape, scheme, self.device, Strided(torch.float32, (0, 0)))
        return self._encoder(shape, x, scheme, output, _DEFAULT)

    def rms_norm_quantize(
        self,
        x: torch.Tensor,
        weight: torch.Tensor,
        residual: torch.Tensor | None,
        scheme: Scheme,
        eps: float,
        config: QuantizeConfig,
    ) -> Callable[..., tuple[QuantTensor, torch.Tensor]] | None:
        """The function returns the result and the values that were normed."""
        scheme, shape, adds = _with_scale_dtype(scheme, x), tuple(x.shape), residual is not None
        # Besides the inputs, a lane keeps the values as floats across the sum of their squares.
        held_bytes = x.itemsize * (1 + adds) + weight.itemsize + 2
        policy = whole_row_policy(shape[-1], scheme.block[1], held_bytes, config)
        if policy is None or not has_row_quantizer(scheme):
            return None
        output = QuantizedOutput(shape, scheme, self.device)
        operands = {"x": Strided.of(x), "weight": Strided.of(weight), "out": output.data, "scales": output.scales}
        if residual is not None:
            operands |= {"residual": Strided.of(residual), "sum": Strided.row_major(shape, x.dtype)}
        source = f"NormedRows<{FLOAT_DTYPES[x.dtype]}, aligned, {FLOAT_DTYPES[weight.dtype]}, {str(adds).lower()}>"
        step = _quantize_rows(source, scheme, scheme.element)
        start = self._bind(Job(shape, operands, policy, config).over_rows("quantize_rows", step, eps=eps))

        def run(
            x: torch.Tensor, weight: torch.Tensor, residual: torch.Tensor | None
        ) -> tuple[QuantTensor, torch.Tensor]:
            result, total = output.allocate(x), x if residual is None else x.new_empty(shape)
            more = () if residual is None else (residual.data_ptr(), total.data_ptr())
            start(x.data_ptr(), weight.data_ptr(), result.data.data_ptr(), result.scales.data_ptr(), *more)
            return result, total

        return run

    def dequantize(self, x: Quantized, dtype: torch.dtype) -> Callable[[QuantTensor], torch.Tensor] | None:
        if x.element.name not in _FLOAT_ELEMENTS or x.shuffle or dtype not in ACTIVATION_DTYPES:
            return None
        if x.packed_axis == -2:
            return lambda x: x.mT.dequantize(dtype).mT
        if x.data.strides[-1] != 1:
            return None  # torch keeps the layout, and so reads it well
        operands = {"x": x.data, "scales": x.scales, "out": Strided.row_major(x.shape, dtype)}
        start = self._apply_scales(x.shape, operands, (x.element.name, FLOAT_DTYPES[dtype]), x.block, _DEFAULT)
        shape = x.shape

        def run(x: QuantTensor) -> torch.Tensor:
            out = x.data.new_empty(shape, dtype=dtype)
            start(x.data.data_ptr(), x.scales.data_ptr(), out.data_ptr())
            return out

        return run

    def cast(self, x: torch.Tensor, dtype: torch.dtype, rule: str) -> Callable[[torch.Tensor], torch.Tensor]:
        row = (1, x.numel())
        source = Strided(x.dtype, (0, 1), Strided.of(x).aligned or not x.is_contiguous())
        operands = {"x": source, "out": Strided.row_major(row, dtype)}
        # One policy for every size, so that a new size compiles nothing.
        job = Job(row, operands, span_policy(2**31, 1, _DEFAULT), _DEFAULT)
        step = f"Cast<{FLOAT_DTYPES[x.dtype]}, {FLOAT_DTYPES[dtype]}, aligned, CastRule::{rule}>"
        run = _filling(tuple(x.shape), dtype, self._bind(job.over_rows("elementwise", step)))
        return run if x.is_contiguous() else lambda x: run(x.contiguous())

    def _row_aligner(self, shape: tuple[int, int], x: Strided) -> ScratchWriter:
        """Unlike torch's copy, it lets the next kernel start early."""
        pitch = aligned_pitch(shape[1], x.dtype)
        operands = {"x": x, "out": Strided(x.dtype, (pitch, 1))}
        # Where columns are contiguous, a wave takes 16 rows, so that each of its loads meets few cache lines.
        policy = span_policy(2 * PIECE if x.strides[0] == 1 else shape[1], 1, _FOR_COPIES)
        job = Job(shape, operands, policy, _FOR_COPIES)
        start = self._bind(job.over_rows("elementwise", f"Copy<{FLOAT_DTYPES[x.dtype]}, aligned>"))
        return ScratchWriter(start, shape[0] * pitch)

    def _encode(
        self, x: torch.Tensor, scales: torch.Tensor, scheme: Scheme, config: QuantizeConfig
    ) -> Callable[..., QuantTensor] | None:
        if scheme.element not in _FLOAT_ELEMENTS:
            return None
        output = QuantizedOutput(x.shape, scheme, self.device, Strided.of(scales_to_keep(x, scheme, scales)))
        encode = self._encoder(x.shape, Strided.of(x), scheme, output, config)
        return lambda x, scales, offsets: encode(x, scales_to_keep(x, scheme, scales))

    def _encoder(
        self, shape: tuple[int, ...], x: Strided, scheme: Scheme, output: QuantizedOutput, config: QuantizeConfig
    ) -> Callable[[torch.Tensor, torch.Tensor], QuantTensor]:
        operands = {"x": x, "scales": output.scales, "out": output.data}
        start = self._apply_scales(shape, operands, (FLOAT_DTYPES[x.dtype], scheme.element), scheme.block, config)

        def run(x: torch.Tensor, scales: torch.Tensor) -> QuantTensor:
            result = output.allocate(x, scales)
            start(x.data_ptr(), result.scales.data_ptr(), result.data.data_ptr())
            return result

        return run

    def _apply_scales(
        self,
        shape: tuple[int, ...],
        operands: Mapping[str, Strided],
        types: tuple[str, str],
        block: tuple[int, int],
        config: QuantizeConfig,
    ) -> Callable[..., None]:
        step = f"ApplyScales<{types[0]}, {types[1]}, aligned, {grid_type(operands['scales'].dtype, block)}>"
        return self._bind(
            Job(shape, operands, span_policy(shape[-1], 1, config), config).over_rows("elementwise", step)
        )

    def _quantize_plain_rows(
        self, shape: tuple[int, ...], x: Strided, scheme: Scheme, output: QuantizedOutput, config: QuantizeConfig
    ) -> Callable[..., None] | None:
        return self._plain_rows(
            shape, {"x": x, "out": output.data, "scales": output.scales}, scheme, scheme.element, config
        )

    def _round_trip_plain_rows(
        self, shape: tuple[int, ...], x: Strided, scheme: Scheme, dtype: torch.dtype, config: QuantizeConfig
    ) -> Callable[..., None] | None:
        operands = {"x": x, "out": Strided.row_major(shape, dtype)}
        return self._plain_rows(shape, operands, _with_scale_dtype(scheme, x), FLOAT_DTYPES[dtype], config)

    def _plain_rows(
        self,
        shape: tuple[int, ...],
        operands: Mapping[str, Strided],
        scheme: Scheme,
        out_type: str,
        config: QuantizeConfig,
    ) -> Callable[..., None] | None:
        """For blocks within a row, or of a whole matrix. The result takes the pointers of the operands."""
        if not has_row_quantizer(scheme) and not (_has_quantizer(scheme) and scheme.block == (-1, -1)):
            return None
        dtype, columns = operands["x"].dtype, shape[-1]
        source = f"PlainRows<{FLOAT_DTYPES[dtype]}, aligned>"
        job = Job(shape, operands, span_policy(columns, scheme.block[1], config), config)
        if scheme.block == (1, -1):
            policy = whole_row_policy(columns, 1, dtype.itemsize, config)
            if policy is None and len(shape) == 2:
                return self._in_two_passes(_rows_as_matrices(job), source, replace(scheme, block=(-1, -1)), out_type)
            if policy is None:
                return None
            job = replace(job, policy=policy)
        if scheme.block == (-1, -1):
            return self._in_two_passes(job, source, scheme, out_type)
        return self._bind(job.over_rows("quantize_rows", _quantize_rows(source, scheme, out_type)))

    def _in_two_passes(self, job: Job, source: str, scheme: Scheme, out_type: str) -> _TwoPasses:
        """For one scale a matrix. Partial maxima need no atomics, and so no launch that clears them."""
        most = self.machine.target(self.device).multiprocessors * _PARTIALS_PER_MULTIPROCESSOR
        count = min(math.prod(job.row_tiles), ceil_div(most, job.matrices))
        shape = (job.matrices, 1, count)
        job = replace(job, operands={"partials": Strided.row_major(shape, torch.float32), **job.operands})
        first = self._bind(job.partial_amaxes(source, count))
        second = self._bind(
            job.over_rows("quantize_rows", _quantize_rows(source, scheme, out_type), partial_count=count)
        )
        return _TwoPasses(first, second, math.prod(shape) * torch.float32.itemsize, self.device)

    def _bind(self, launch: Launch) -> Callable[..., None]:
        return self.machine.bind(launch, self.device)


def _with_scale_dtype(scheme: Scheme, x: torch.Tensor | Strided) -> Scheme:
    return scheme if scheme.scale_dtype else replace(scheme, scale_dtype=x.dtype)


def _has_quantizer(scheme: Scheme) -> bool:
    return scheme.element in _FLOAT_ELEMENTS and scheme.scale_dtype in (torch.float32, E8M0)


def has_row_quantizer(scheme: Scheme) -> bool:
    return _has_quantizer(scheme) and scheme.block[0] == 1 and scheme.block[1] in (-1, *BLOCK_SIDES)


def _quantize_rows(source: str, scheme: Scheme, out_type: str) -> str:
    return f"QuantizeRows<{source}, {scheme_type(scheme)}, {scheme.block[0]}, {out_type}>"


def _rows_as_matrices(job: Job) -> Job:
    operands = {role: replace(each, strides=(each.strides[0], *each.strides)) for role, each in job.operands.items()}
    return replace(job, shape=(job.shape[0], 1, job.shape[1]), operands=operands)


def _filling(
    shape: tuple[int, ...], dtype: torch.dtype, start: Callable[..., None]
) -> Callable[[torch.Tensor], torch.Tensor]:
    def run(x: torch.Tensor) -> torch.Tensor:
        out = x.new_empty(shape, dtype=dtype)
        start(x.data_ptr(), out.data_ptr())
        return out

    return run
