"""The launches of include/ck_bquant/quant/outer_scaled.hpp."""

from dataclasses import replace

import torch

from ck_bquant.formats.descriptions import Array, Quantized, Strided
from ck_bquant.gpu.cxx_types import scheme_type
from ck_bquant.gpu.quant.launches import Job, Operand, parts_of
from ck_bquant.gpu.target import Target
from ck_bquant.plan.launches import Buffer, Plan
from ck_bquant.scheme import Scheme

_HEADER = "outer_scaled"


def append_outer_scaled(
    plan: Plan, job: Job, scheme: Scheme, holds: Quantized, given: Buffer[Array] | None, target: Target
) -> Buffer[Quantized]:
    """`job` has only its input."""
    outer = given
    if outer is None:
        source = f"FiniteBlocks<{job.source}, {scheme.block[1]}>"
        first = job.with_partial_amaxes(plan, _HEADER, source, target)
        outer = plan.allocate("outer scales", Array.row_major((job.matrices, 1, 1), torch.float32))
        kernel = f"OuterScaleKernel<policy, {scheme_type(scheme)}>"
        plan.launches.append(first.adding(out=Operand.of(outer)).in_blocks(_HEADER, kernel, job.matrices))
    out = plan.allocate("codes", holds)
    spread = {
        "partials": Operand(_spread(outer.holds), outer.address()),
        "outer_scales": Operand(_spread(holds.parts["outer_scales"]), out.address("outer_scales")),
    }
    step = f"QuantizeUnderOuterScale<{job.source}, {scheme_type(scheme)}>"
    plan.launches.append(job.adding(**parts_of(out) | spread).over_rows(_HEADER, step))
    return out


def _spread(scales: Array) -> Strided:
    """With a stride of 0 wherever there is only one."""
    axes = zip(scales.shape, scales.layout.strides, strict=True)
    return replace(scales.layout, strides=tuple(stride * (size > 1) for size, stride in axes))
