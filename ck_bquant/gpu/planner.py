"""Chooses the pipeline and config for a problem."""

from dataclasses import dataclass, replace

from ck_bquant.gpu.config import PIPELINES, Config
from ck_bquant.gpu.heuristics import DECODE_MAX_M, default_config
from ck_bquant.gpu.operands import KernelProblem, a_matrix
from ck_bquant.gpu.pipelines import PIPELINE_TYPES, Pipeline, first_broken
from ck_bquant.gpu.target import Target
from ck_bquant.packing import round_up
from ck_bquant.problem import ALIGNMENT, Problem, Strided


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    problem: Problem
    """As the kernel gets it, so after any copy of A."""
    copies_a: bool
    reason: str


def plan(problem: Problem, target: Target, request: str | None) -> Plan:
    """`request` is a config's name, a pipeline's, or None for the fastest."""
    config = None if request is None or request in PIPELINES else Config.parse(request)
    if request is None:
        name, reason = _fastest_pipeline(problem, target)
    else:
        name, reason = config.pipeline if config else request, "asked for by config"
        if unmet := _unmet_need(name, problem, target):
            raise ValueError(f"config is {request!r}, but the {name} pipeline needs {unmet}")

    kind = PIPELINE_TYPES[name]
    readable = KernelProblem.of(problem).a_layout in kind.a_layouts and a_matrix(problem) is not None
    copies_a = bool(kind.a_layouts) and not readable
    if copies_a:
        pitch = round_up(problem.k, ALIGNMENT // problem.a.dtype.itemsize)
        problem = replace(problem, a=Strided(problem.a.dtype, (pitch, 1)))
        reason += "; A is first copied to aligned rows"

    types = KernelProblem.of(problem)
    pipeline = kind(types, config or default_config(name, types, target, problem.m, problem.n, problem.k), target)
    if fault := pipeline.fault():
        raise ValueError(f"config is {str(pipeline.config)!r}, but the {name} pipeline needs {fault}")
    return Plan(pipeline, problem, copies_a, reason)


def _fastest_pipeline(problem: Problem, target: Target) -> tuple[str, str]:
    decode_needs = _unmet_need("decode", problem, target)
    hopper_needs = _unmet_need("hopper", problem, target)
    if not decode_needs and problem.m <= DECODE_MAX_M[target.is_hopper]:
        return "decode", f"M = {problem.m} is small, so reading the weights takes the time"
    if not hopper_needs:
        return "hopper", f"the tile with the least estimated time on {target.multiprocessors} multiprocessors"
    if decode_needs:
        return "portable", f"the decode pipeline needs {decode_needs}, and the hopper pipeline {hopper_needs}"
    return "portable", f"M = {problem.m} is too large for the decode pipeline, and hopper needs {hopper_needs}"


def _unmet_need(pipeline: str, problem: Problem, target: Target) -> str | None:
    return first_broken(PIPELINE_TYPES[pipeline].needs(problem, target))
