"""Turns a planned GEMM into C++ source and a launch."""

import functools
from dataclasses import replace

from ck_bquant.formats import ACTIVATION_DTYPES, SCALE_DTYPES
from ck_bquant.gpu.arguments import OPERANDS, TENSOR_MAP_ALIGNMENT, TENSOR_MAP_BYTES, GemmArgs, TensorView
from ck_bquant.gpu.config import Config
from ck_bquant.gpu.launch import Instance, Launch
from ck_bquant.gpu.pipelines import Pipeline
from ck_bquant.packing import round_up
from ck_bquant.problem import Problem, Strided

_HOPPER_MAPS = 3

_SOURCE = """\
#include "ck_bquant/gemm/epilogue.hpp"
#include "ck_bquant/gemm/kernel.hpp"
#include "ck_bquant/gemm/{pipeline.header}.hpp"

namespace ck_bquant {{

struct Problem {{
  using A = {a};
  using B = Quantized<{p.element.name}, Block{{.k = {p.block_k}, .n = {p.block_n}}}, {scale}, {has_zeros}>;
  using Bias = {bias};
  using Out = {out};
  static constexpr Layouts layouts{{.a = Layout::{p.a_layout}, .b = Layout::{p.b_layout}, .aligned_out_rows = {aligned}}};
}};
constexpr Policy policy{{.tile = {{.m = {c.m}, .n = {c.n}, .k = {c.k}}}, .waves = {c.waves}, .stages = {c.stages},
                        .split_k = {c.split_k}, .multicast = {c.multicast}, .blocks_per_sm = {c.blocks_per_sm},
                        .staged_out = {staged}, .widest_partial_sums = {c.partial}}};
using Kernel = GemmKernel<Problem, policy, {pipeline.template}, {pipeline.scheduler}, BiasEpilogue>;
static_assert(Kernel::threads == {pipeline.threads} && Kernel::shared_bytes == {pipeline.shared_bytes});

CK_DEFINE_KERNEL({name}, Kernel)

}}  // namespace ck_bquant
"""


@functools.cache
def instance_of(pipeline: Pipeline) -> Instance:
    p, c = pipeline.problem, pipeline.config
    a, bias, out = (ACTIVATION_DTYPES[dtype] for dtype in (p.a_dtype, p.bias_dtype, p.out_dtype))
    scale = SCALE_DTYPES[p.scale_dtype]
    compiled = replace(c, prefetch_k=Config.prefetch_k, raster=Config.raster, fill=0, pad=0)
    name = f"{compiled}_{a}_{p.a_layout}_{p.element.name}{'_zp' * p.has_zeros}_{p.b_layout}_b{p.block_k}x{p.block_n}_{scale}"
    flags = {"has_zeros": p.has_zeros, "aligned": p.aligned_out_rows, "staged": pipeline.stages_out}
    words = {key: str(value).lower() for key, value in flags.items()}
    source = _SOURCE.format(pipeline=pipeline, p=p, c=c, a=a, bias=bias, out=out, scale=scale, name=name, **words)
    return Instance(name, source)


def launch_of(pipeline: Pipeline, problem: Problem) -> Launch:
    b, config = problem.b, pipeline.config
    arguments = GemmArgs(
        a=_view(problem.a),
        b=_view(b.data, transpose=not b.shuffle),
        scales=_view(b.scales, transpose=True),
        zeros=_view(b.zeros, transpose=True),
        bias=TensorView(None, 0, problem.bias.strides[0] if problem.bias else 0),
        out=_view(problem.out),
        m=problem.m,
        n=problem.n,
        k=problem.k,
        raster=config.raster,
        prefetch_k=config.prefetch_k,
    )
    maps = pipeline.tensor_maps(problem)
    start = _HOPPER_MAPS * TENSOR_MAP_BYTES if maps else 0
    packed = bytes(start) + bytes(arguments)
    return Launch(
        instance=instance_of(pipeline),
        blocks=pipeline.blocks(problem.m, problem.n),
        threads=pipeline.threads,
        cluster=config.cluster,
        shared_bytes=pipeline.target.shared_bytes_per_block(config.pad) if config.pad else pipeline.shared_bytes,
        arguments=packed.ljust(round_up(len(packed), TENSOR_MAP_ALIGNMENT), b"\0") if maps else packed,
        pointer_offsets=tuple(start + getattr(GemmArgs, name).offset for name in OPERANDS),
        maps=maps,
    )


def _view(operand: Strided | None, *, transpose: bool = False) -> TensorView:
    return TensorView(None, *operand.strides[:: -1 if transpose else 1]) if operand else TensorView()
