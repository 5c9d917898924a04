"""Turns a planned GEMM into C++ source and a launch."""

import functools
from dataclasses import replace

from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.gpu.arguments import (
    OPERANDS,
    TENSOR_MAP_ALIGNMENT,
    TENSOR_MAP_BYTES,
    TENSOR_MAPS,
    Divisor,
    Divisors,
    GemmArgs,
    GroupStrides,
    TensorView,
)
from ck_bquant.gpu.config import NO_FUSION, Config
from ck_bquant.gpu.cxx_types import quantized_type, scheme_type
from ck_bquant.gpu.launch import Instance, Launch
from ck_bquant.gpu.operands import KernelProblem, QuantizedType
from ck_bquant.gpu.pipelines import Pipeline, Sizes
from ck_bquant.packing import ceil_div, round_up
from ck_bquant.problem import Problem, Quantized, Strided

_SOURCE = """\
{includes}

namespace ck_bquant {{

struct Problem {{
  using A = {a};
  using B = {b};
  using Bias = {bias};
  using Out = {out};
  using OutQuant = {out_quant};
  static constexpr Layouts layouts{{.a = Layout::{p.a_layout}, .b = Layout::{p.b_layout},
                                   .aligned_out_rows = {p.aligned_out_rows:d}}};
  static constexpr Activation activation = Activation::{activation};
  static constexpr bool is_grouped = {p.is_grouped:d}, is_swapped = {p.transposed:d};
}};
constexpr Policy policy{{.tile = {{.m = {c.m}, .n = {c.n}, .k = {c.k}}}, .waves = {c.waves}, .stages = {c.stages},
                        .split_k = {c.split_k}, .multicast = {c.multicast}, .blocks_per_sm = {c.blocks_per_sm},
                        {more_policy}}};
using Kernel = GemmKernel<Problem, policy, {template}Pipeline, {pipeline.scheduler}, {epilogue}>;
static_assert(Kernel::threads == {pipeline.threads} && Kernel::shared_bytes == {pipeline.shared_bytes});

CK_DEFINE_KERNEL({name}, Kernel)

}}  // namespace ck_bquant
"""


@functools.cache
def instance_of(pipeline: Pipeline) -> Instance:
    p, c = pipeline.problem, pipeline.config
    a = quantized_type(p.a) if isinstance(p.a, QuantizedType) else ACTIVATION_DTYPES[p.a]
    name = f"{replace(c, prefetch_k=Config.prefetch_k, raster=Config.raster, fusion=NO_FUSION)}_{_label(p)}"
    source = _SOURCE.format(
        includes="\n".join(f'#include "ck_bquant/{header}.hpp"' for header in pipeline.headers),
        pipeline=pipeline,
        p=p,
        c=c,
        name=name,
        a=f"QuantizedOnLoad<{a}, {scheme_type(p.a_quant)}>" if p.a_quant else a,
        b=quantized_type(p.b),
        bias=ACTIVATION_DTYPES[p.bias_dtype],
        out=ACTIVATION_DTYPES[p.out_dtype],
        out_quant=scheme_type(p.out_quant),
        activation=p.activation.name if p.activation else "none",
        more_policy=", ".join(f".{field} = {value}" for field, value in pipeline.policy_fields().items()),
        template=pipeline.name.capitalize(),
        epilogue="TransposedEpilogue" if p.transposed else "ActivationEpilogue",
    )
    return Instance(name, source)


def launch_of(pipeline: Pipeline, problem: Problem, out_scales: Strided | None = None) -> Launch:
    """`out_scales` is for a kernel that reads them; those of `out_quant` follow from the problem."""
    maps = pipeline.tensor_maps(problem)
    start = len(TENSOR_MAPS) * TENSOR_MAP_BYTES if maps else 0
    packed = bytes(start) + bytes(_arguments(pipeline, problem, out_scales))
    return Launch(
        instance=instance_of(pipeline),
        blocks=pipeline.blocks(Sizes.of(problem)),
        threads=pipeline.threads,
        cluster=pipeline.config.cluster,
        shared_bytes=pipeline.shared_bytes,
        arguments=packed.ljust(round_up(len(packed), TENSOR_MAP_ALIGNMENT), b"\0") if maps else packed,
        pointer_offsets=tuple(start + getattr(GemmArgs, name).offset for name in OPERANDS),
        maps=maps,
        spreads=pipeline.config.cluster <= 2,  # larger clusters cannot use every multiprocessor
    )


def _arguments(pipeline: Pipeline, problem: Problem, out_scales: Strided | None) -> GemmArgs:
    b, out_quant = problem.b, problem.out_quant
    stacks = (b.data, b.scales, b.zeros, problem.bias)
    return GemmArgs(
        a=view_of(problem.a_data),
        a_scales=view_of(problem.a.scales if isinstance(problem.a, Quantized) else None),
        b=view_of(b.data, transpose=not b.shuffle),
        scales=view_of(b.scales, transpose=True),
        zeros=view_of(b.zeros, transpose=True),
        bias=_row(problem.bias),
        offsets=view_of(problem.offsets) if problem.offsets and problem.offsets.strides[1:] else _row(problem.offsets),
        out=view_of(problem.out),
        out_scales=TensorView(None, ceil_div(problem.out_columns, out_quant.block[1]), 1)
        if out_quant
        else view_of(out_scales),
        group_strides=GroupStrides(*(stack.strides[0] if stack and problem.offsets else 0 for stack in stacks)),
        m=problem.m,
        k=problem.k,
        n=problem.n // pipeline.problem.halves,
        groups=problem.groups,
        prefetch_k=pipeline.config.prefetch_k,
        divisors=Divisors() if problem.offsets else _divisors(pipeline, Sizes.of(problem)),
    )


def _divisors(pipeline: Pipeline, sizes: Sizes) -> Divisors:
    c = pipeline.config
    m_tiles, n_tiles = ceil_div(sizes.m, c.m), pipeline.n_tiles(sizes)
    height = min(c.raster, m_tiles)
    return Divisors(
        band_tiles=Divisor.of(height * n_tiles),
        band_height=Divisor.of(height),
        last_band_height=Divisor.of(m_tiles % height or height),
        m_tiles=Divisor.of(m_tiles),
        parts=Divisor.of(ceil_div(pipeline.blocks(sizes), m_tiles)),
    )


def view_of(operand: Strided | None, *, transpose: bool = False) -> TensorView:
    return TensorView(None, *operand.strides[-2:][:: -1 if transpose else 1]) if operand else TensorView()


def _row(operand: Strided | None) -> TensorView:
    return TensorView(None, 0, operand.strides[-1] if operand else 0)


def _label(p: KernelProblem) -> str:
    """Enough of the problem to tell kernels apart in a profile."""
    a = p.a.element.name if isinstance(p.a, QuantizedType) else ACTIVATION_DTYPES[p.a]
    extras = {"zp": p.b.has_zeros, "qin": p.a_quant, "qout": p.out_quant, "grouped": p.is_grouped, "swap": p.transposed}
    words = (a, p.a_layout, p.b.element.name, p.b_layout, f"b{p.b.block_k}x{p.b.block_rows}")
    return "_".join(
        (*words, *(word for word, holds in extras.items() if holds), *([p.activation.name] if p.activation else []))
    )
