"""Lists the kernels that a problem needs, without running anything."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch

from ck_bquant.gpu.instance import launch_of
from ck_bquant.gpu.launch import Instance, Launch
from ck_bquant.gpu.planner import Plan, distinct_sizes, plan
from ck_bquant.gpu.quant import QuantKernels
from ck_bquant.gpu.shifted import shifted_launches
from ck_bquant.gpu.target import Target
from ck_bquant.problem import Problem, Quantized, Strided
from ck_bquant.quantize_config import QuantizeConfig


@dataclass(frozen=True)
class Recorder:
    """A Machine that only notes what it is asked to bind."""

    gpu: Target
    launches: list[Launch] = field(default_factory=list)

    def target(self, device: torch.device) -> Target:
        return self.gpu

    def bind(self, launch: Launch, device: torch.device) -> Callable[..., None]:
        self.launches.append(launch)
        return lambda *pointers: None


def launches_up_to(problem: Problem, target: Target, max_m: int) -> list[Launch]:
    """One launch for each kernel that any M from 1 to `max_m` needs."""
    by_instance: dict[Instance, Launch] = {}
    for m in distinct_sizes(problem, target, max_m):
        sized = problem.with_rows(m)
        by_instance |= {launch.instance: launch for launch in launches_of(sized, plan(sized, target, None))}
    return list(by_instance.values())


def launches_of(problem: Problem, planned: Plan) -> Iterator[Launch]:
    """The GEMM's kernel, and the quantizers of the steps around it."""
    left, unshifted = planned.chain.problem, planned.chain.unshifted
    yield from shifted_launches(unshifted, planned) if unshifted else [launch_of(planned.pipeline, left)]

    recorder = Recorder(planned.pipeline.target)
    kernels = QuantKernels(recorder, problem.device)
    _, rounding = planned.chain.split_at_rounding()
    is_served = unshifted or (rounding and kernels.scratch_writer(rounding) and rounding.problem.a_quant)
    if problem.a_quant and not left.a_quant and not is_served:
        a = _stand_in(problem.m, problem.k, problem.a_data)
        if isinstance(left.a, Quantized):
            kernels.quantize(a, None, None, problem.a_quant, QuantizeConfig())
        else:
            kernels.round_trip(a, problem.a_quant, left.a.dtype)
    elif isinstance(problem.a, Quantized) and not isinstance(left.a, Quantized):
        kernels.dequantize(problem.a, left.a.dtype)
    if problem.out_quant and not left.out_quant:
        out = _stand_in(problem.m, problem.out_columns, problem.out)
        kernels.quantize(out, None, None, problem.out_quant, QuantizeConfig())
    yield from recorder.launches


def _stand_in(rows: int, columns: int, like: Strided) -> torch.Tensor:
    return torch.empty_strided((rows, columns), like.strides, dtype=like.dtype, device="meta")
