"""Chooses how a problem runs: the pipeline, the steps around its kernel, and the config."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from ck_bquant.formats import ELEMENTS
from ck_bquant.gpu.cache import remembered_choice
from ck_bquant.gpu.config import NO_FUSION, PIPELINES, Config, Fusion
from ck_bquant.gpu.operands import TUNED_BLOCK_K, WHOLE_AXIS, KernelProblem, Layout, QuantizedType, a_matrix, b_matrix
from ck_bquant.gpu.pipelines import PIPELINE_TYPES, Pipeline, Sizes, first_broken
from ck_bquant.gpu.pipelines.base import is_tuned_fp8
from ck_bquant.gpu.target import Target
from ck_bquant.packing import round_up
from ck_bquant.problem import Problem, Quantized
from ck_bquant.scheme import E8M0, Scheme
from ck_bquant.steps import Chain
from ck_bquant.tuning.tables import Entry, entries_for

# What a step around the kernel costs.
_STEP_US = 1.4
_STEP_BYTES_PER_US = 3.2e6
_TUNED_REACH = 4
"""A config that was tuned for one M is considered for those within this factor."""
_MXFP8 = QuantizedType(ELEMENTS["e4m3"], 32, 1, E8M0, has_zeros=False)


@dataclass(frozen=True)
class Plan:
    pipeline: Pipeline
    chain: Chain
    """Its problem is the kernel's."""
    reason: str
    is_tuned: bool = False

    @property
    def estimate_us(self) -> float:
        return self.pipeline.estimate_us(Sizes.of(self.chain.problem)) + _steps_us(self.chain)


@dataclass(frozen=True)
class _Route:
    pipeline: str
    fusion: Fusion
    chain: Chain
    unmet_need: str | None


def plan(problem: Problem, target: Target, request: str | None) -> Plan:
    """`request` is a config's name, a pipeline's, or None for the fastest."""
    if request is not None and request not in PIPELINES:
        return plan_with(problem, target, Config.parse(request), "asked for by config")
    return (_tuned_plan(problem, target) if request is None else None) or untuned_plan(problem, target, request)


def untuned_plan(problem: Problem, target: Target, request: str | None = None) -> Plan:
    """The least estimated time, among all pipelines or in the one requested."""
    # Choosing for the top of a range of M keeps the kernels few.
    routes = list(_routes(problem, target, (request,) if request else PIPELINES))
    choices = []
    for route in routes:
        if not route.unmet_need:
            rows, left = bucket_of(problem.m), route.chain.problem
            sizes = Sizes(left.m, rows, left.k) if left.transposed else replace(Sizes.of(left), m=rows)
            if best := _fastest(route.pipeline, KernelProblem.of(left), target, sizes):
                steps_us = _steps_us(route.chain, rows_factor=rows / problem.m)
                choices.append((best[0] + steps_us, replace(best[1], fusion=route.fusion)))
    if not choices:
        need = routes[0].unmet_need or "more shared memory than this GPU has"
        raise ValueError(f"config is {request!r}, but the {request} pipeline needs {need}")
    time, config = min(choices, key=lambda choice: choice[0])
    unmet = (f"{r.pipeline} needs {r.unmet_need}" for r in routes if r.unmet_need and not r.fusion)
    return plan_with(problem, target, config, "; ".join((f"untuned: the least estimated time, {time:.1f} us", *unmet)))


def plan_with(problem: Problem, target: Target, config: Config, reason: str) -> Plan:
    """Raises ValueError if the config cannot run this problem."""
    route = _route(problem, target, config.pipeline, config.fusion)
    pipeline = PIPELINE_TYPES[config.pipeline](KernelProblem.of(route.chain.problem), config, target)
    pipeline = pipeline if route.unmet_need else pipeline.fitted()
    if need := route.unmet_need or pipeline.fault():
        raise ValueError(f"config is {str(config)!r}, but the {config.pipeline} pipeline needs {need}")
    return Plan(pipeline, route.chain, "; ".join((reason, *route.chain.words())))


def all_plans(problem: Problem, target: Target) -> Iterator[Plan]:
    """Every way to run a problem that is worth timing."""
    for route in _routes(problem, target, PIPELINES):
        if not route.unmet_need:
            types = KernelProblem.of(route.chain.problem)
            for pipeline in _legal(route.pipeline, types, target, exhaustive=True):
                yield Plan(
                    replace(pipeline, config=replace(pipeline.config, fusion=route.fusion)), route.chain, "a candidate"
                )


def runs_alone(problem: Problem, target: Target, pipeline: str, fusion: Fusion) -> bool:
    """Whether one kernel of this pipeline can do the whole problem."""
    route = _route(problem, target, pipeline, fusion)
    return not route.unmet_need and not route.chain.steps


def bucket_of(m: int) -> int:
    """The largest M that is planned like `m`."""
    power_of_two = 1 << (m - 1).bit_length()
    return power_of_two if m <= 32 else round_up(m, max(16, power_of_two // 16))


def distinct_sizes(problem: Problem, target: Target, max_m: int) -> list[int]:
    """Values of M whose plans, between them, are those of every M from 1 to `max_m`."""
    sizes, m = {entry.m for entry in entries_for(problem, device_name(target)) if entry.m <= max_m}, 0
    while m < max_m:
        m = bucket_of(m + 1)
        sizes.add(m)
    return sorted(sizes)


def device_name(target: Target) -> str:
    """What tuned tables call this GPU."""
    return f"{target.arch}_{target.multiprocessors}sm"


def _tuned_plan(problem: Problem, target: Target) -> Plan | None:
    """Each M that is not itself tuned is planned like the top of its bucket."""
    entries, top = entries_for(problem, device_name(target)), bucket_of(problem.m)
    legal: dict[int, tuple[Entry, Plan]] = {}
    for entry in entries:
        if entry.m not in legal and (entry.m == problem.m or 1 / _TUNED_REACH <= entry.m / top <= _TUNED_REACH):
            with contextlib.suppress(ValueError):
                planned = plan_with(problem, target, Config.parse(entry.config), entry.reason(problem.m))
                legal[entry.m] = entry, replace(planned, is_tuned=True)
    if in_bucket := [m for m in legal if bucket_of(m) == top]:
        return legal[problem.m if problem.m in legal else max(in_bucket)][1]

    def lag(config: Config, m: int) -> float:
        sized = problem.with_rows(m)
        return plan_with(sized, target, config, "").estimate_us / untuned_plan(sized, target).estimate_us

    # A neighbour keeps its measured lead over the untuned choice, less what the cost model says it loses at this M.
    neighbours = max((m for m in legal if m < top), default=0), min((m for m in legal if m > top), default=0)
    leads = []
    for entry, planned in (legal[m] for m in neighbours if m and legal[m][0].speedup > 1):
        with contextlib.suppress(ValueError):
            config = planned.pipeline.config
            leads.append((entry.speedup * lag(config, entry.m) / lag(config, top), planned))
    return max((pair for pair in leads if pair[0] > 1), key=lambda pair: pair[0], default=(1, None))[1]


def _routes(problem: Problem, target: Target, pipelines: tuple[str, ...]) -> Iterator[_Route]:
    has_fp8_a = _fp8_a(problem) is not None
    for_a = {
        "decode": [Fusion.qin] * bool(problem.a_quant) + [Fusion.wide] * has_fp8_a,
        "hopper": [Fusion.wide, Fusion.swap] * has_fp8_a + [Fusion.swap | Fusion.shift] * _can_shift(problem),
    }
    for_out = [NO_FUSION, *[Fusion.qout] * bool(problem.out_quant)]
    for name in pipelines:
        for a_fusion, out_fusion in itertools.product([NO_FUSION, *for_a.get(name, [])], for_out):
            yield _route(problem, target, name, a_fusion | out_fusion)


def _route(problem: Problem, target: Target, name: str, fusion: Fusion) -> _Route:
    kind, chain, a = PIPELINE_TYPES[name], Chain(problem), _fp8_a(problem)
    if Fusion.qout not in fusion:
        chain = chain.without_out_quant()
    shifts = fusion == Fusion.swap | Fusion.shift and _can_shift(problem)
    if not shifts and not _fuses_activation(problem):
        chain = chain.without_activation()
    if shifts:
        chain = chain.without_activation(torch.bfloat16).with_shifted_exponents()
    elif Fusion.wide in fusion or not (a and kind.multiplies_fp8(a, QuantizedType.of(problem.b, -2))):
        chain = chain.with_dense_a()
    elif Fusion.qin not in fusion:
        chain = chain.with_quantized_a()
    if Fusion.swap in fusion and name == "hopper" and _can_swap(chain.problem):
        chain = (chain if a_matrix(chain.problem) else chain.with_aligned_a()).transposed()
    elif not kind.reads_a_in_place(chain.problem):
        chain = chain.with_aligned_a()

    left, schemes = chain.problem, "FP8 in blocks of 32, 64 or 128 along a row, with fp32 or e8m0 scales"
    needs = [
        (
            Fusion.shift not in fusion or shifts,
            "MXFP8 in aligned rows along K, a bf16 output in aligned rows, and swap",
        ),
        *kind.needs(left, target),
        (Fusion.qin not in fusion or _is_fusable(left.a_quant), f"an a_quant of {schemes}"),
        (Fusion.qout not in fusion or _is_fusable(left.out_quant), f"an out_quant of {schemes}"),
        (
            Fusion.swap not in fusion or left.transposed,
            "FP8 B along K in blocks that span rows or all of K, and a plain output",
        ),
    ]
    return _Route(name, fusion, chain, first_broken(needs))


def _fp8_a(problem: Problem) -> QuantizedType | None:
    """A's type once it is quantized, if it ever is."""
    if problem.a_quant:
        made = Quantized.made_by(problem.a_quant, (problem.m, problem.k), problem.a_data.dtype, problem.device)
        return QuantizedType.of(made, -1)
    return QuantizedType.of(problem.a, -1) if isinstance(problem.a, Quantized) else None


def _can_swap(problem: Problem) -> bool:
    types = KernelProblem.of(problem)
    is_plain = not (problem.offsets or problem.activation or problem.out_quant) and types.aligned_out_rows
    weights_fit = is_tuned_fp8(types.b) and types.b_layout is Layout.along_k and b_matrix(problem.b) is not None
    has_few_scales = types.b.block_rows % 32 == 0 or types.b.block_k == WHOLE_AXIS
    return isinstance(problem.a, Quantized) and is_plain and weights_fit and has_few_scales


def _can_shift(problem: Problem) -> bool:
    types = KernelProblem.of(problem)
    if not (_fp8_a(problem) == types.b == _MXFP8 and types.a_layout is types.b_layout is Layout.along_k):
        return False
    sums = Chain(problem).without_out_quant().without_activation(torch.bfloat16).problem
    is_plain = not problem.offsets and KernelProblem.of(sums).aligned_out_rows
    fits = problem.k % _MXFP8.block_k == 0 and types.token_bytes <= 2 and types.out_dtype == torch.bfloat16
    return is_plain and fits and a_matrix(problem) is not None and b_matrix(problem.b) is not None


def _is_fusable(scheme: Scheme | None) -> bool:
    return (
        scheme is not None
        and scheme.element in ("e4m3", "e5m2")
        and scheme.block in ((1, 32), (1, 64), (1, 128))
        and scheme.scale_dtype in (torch.float32, E8M0)
    )


def _fuses_activation(problem: Problem) -> bool:
    """A tile takes rows from both halves of B, so the second must start as evenly as the first."""
    if not problem.activation or problem.activation.gate != "halves":
        return True
    return problem.n // 2 % max(TUNED_BLOCK_K, math.gcd(128, QuantizedType.of(problem.b, -2).block_rows or 1)) == 0


def _steps_us(chain: Chain, rows_factor: float = 1) -> float:
    return sum(
        step.launches * _STEP_US + (step.bytes_moved * rows_factor + step.fixed_bytes) / _STEP_BYTES_PER_US
        for step in chain.steps
        if step.bytes_moved
    )


@functools.cache
def _legal(name: str, problem: KernelProblem, target: Target, *, exhaustive: bool) -> list[Pipeline]:
    kind = PIPELINE_TYPES[name]
    pipelines = (kind(problem, config, target) for config in kind.candidates(problem, target, exhaustive=exhaustive))
    return [pipeline for pipeline in pipelines if not pipeline.fault()]


@functools.lru_cache(maxsize=1 << 14)
def _fastest(name: str, problem: KernelProblem, target: Target, sizes: Sizes) -> tuple[float, Config] | None:
    def choose() -> str:
        timed = ((each.estimate_us(sizes), each) for each in _legal(name, problem, target, exhaustive=False))
        best = min(timed, key=lambda choice: choice[0], default=None)
        return f"{best[0]} {best[1].for_sizes(sizes)}" if best else ""

    time, _, config = remembered_choice(repr((name, problem, target, sizes)), choose).partition(" ")
    return (float(time), Config.parse(config)) if config else None
