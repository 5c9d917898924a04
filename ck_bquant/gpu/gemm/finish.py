"""The epilogue as a kernel of its own; see include/ck_bquant/gemm/finish_pipeline.hpp."""

from dataclasses import replace
from typing import Any

import torch

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.formats.descriptions import Array
from ck_bquant.gpu.gemm import schedulers
from ck_bquant.gpu.gemm.arguments import gemm_arguments
from ck_bquant.gpu.gemm.config import Config
from ck_bquant.gpu.gemm.instance import Parts, gemm_instance
from ck_bquant.gpu.gemm.operands import KernelProblem
from ck_bquant.gpu.jit.launch import Launch
from ck_bquant.gpu.target import Target
from ck_bquant.plan.backend import output_of
from ck_bquant.plan.launches import Buffer, Plan
from ck_bquant.plan.operands import GemmOperands
from ck_bquant.plan.problem import Problem

_THREADS, _TOKENS = 256, 8
_MOST_BLOCKS = 1 << 20


def append_finish(
    plan: Plan, problem: Problem, operands: GemmOperands, sums: Buffer[Array], target: Target
) -> Buffer[Any]:
    """Takes the place of the GEMM of `problem`, given its sums: a row for each token, or two that add up."""
    terms, out = sums.holds.shape[0] // problem.m, output_of(plan, problem, operands)
    b = replace(problem.b, outer_scales=None, outer_axis=None)  # they are in the sums
    problem = replace(problem, a=sums.holds.layout, b=b, a_quant=None)
    types, waves = KernelProblem.of(problem), _THREADS // target.wave_size
    assert types.a == torch.float32
    config = Config("finish", _TOKENS // terms, 2 * _THREADS * types.halves, 1, waves)
    m_tiles, n_tiles = ceil_div(problem.m, config.m), ceil_div(problem.n, config.n)
    if operands.offsets:
        scheduler, schedule = "GroupedScheduler", schedulers.grouped(operands.offsets, problem)
    else:
        scheduler, schedule = "PersistentScheduler", schedulers.persistent(m_tiles, n_tiles, raster=1)
    headers, policy = ("gemm/kernel", "gemm/finish_pipeline"), {"waves": waves, "terms": terms}
    instance = gemm_instance(types, config, Parts(headers, policy, scheduler, "ActivationEpilogue", _THREADS, 0))
    arguments = gemm_arguments(problem, replace(operands, a=sums, out=out), types.halves, 0) + schedule
    blocks = min(min(m_tiles + problem.groups - 1, problem.m) * n_tiles, _MOST_BLOCKS)
    plan.launches.append(Launch.of(instance, blocks, arguments.padded(8)))
    return out
