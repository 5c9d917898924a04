"""The Backend for any machine that runs our GPU kernels."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ck_bquant.backends import Explanation, Runner
from ck_bquant.dispatch import kernels_for
from ck_bquant.formats import Element
from ck_bquant.gpu.instance import launch_of
from ck_bquant.gpu.launch import Launch
from ck_bquant.gpu.operands import TUNED_BLOCK_K
from ck_bquant.gpu.outputs import QuantizedOutput, ScratchWriter
from ck_bquant.gpu.planner import Plan, plan, untuned_plan
from ck_bquant.gpu.shifted import shifted_launches, shifted_runner
from ck_bquant.gpu.shuffle import FragmentShuffle
from ck_bquant.gpu.target import Target
from ck_bquant.packing import Shuffle
from ck_bquant.problem import Problem, Quantized
from ck_bquant.tensor import QuantTensor


class Machine(Protocol):
    def target(self, device: torch.device) -> Target: ...

    def bind(self, launch: Launch, device: torch.device) -> Callable[..., None]:
        """Compiles and loads the kernel. The result takes the launch's pointers, and starts it."""


@dataclass(frozen=True)
class GpuBackend:
    machine: Machine

    def choose_shuffle(self, element: Element, block: tuple[int, int], device: torch.device) -> Shuffle | None:
        # Shuffled codes are fast along one axis only. Where the block would let either axis be K, they stay plain,
        # which the tuned pipelines read both ways; bytes are as fast plain as they would be shuffled.
        tuned_along = [size == -1 or size % TUNED_BLOCK_K == 0 for size in block]
        return FragmentShuffle() if element.bits == 4 and tuned_along == [False, True] else None

    def explain(self, problem: Problem, config: str | None) -> Explanation:
        planned = plan(problem, self.machine.target(problem.device), config)
        return Explanation(planned.pipeline.config.pipeline, str(planned.pipeline.config), planned.reason)

    def prepare(self, problem: Problem, config: str | None) -> Runner:
        target = self.machine.target(problem.device)
        planned = plan(problem, target, config)
        try:
            return self._bound(planned)
        except RuntimeError:
            if not planned.is_tuned:
                raise
            return self._bound(untuned_plan(problem, target))  # the table's config does not build here

    def warm(self, problem: Problem, max_m: int) -> None:
        from ck_bquant.gpu.warmup import launches_up_to  # the quantizers import this module

        launches = launches_up_to(problem, self.machine.target(problem.device), max_m)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda launch: self.machine.bind(launch, problem.device), launches))

    def _bound(self, planned: Plan) -> Runner:
        if problem := planned.chain.unshifted:
            starts = [self.machine.bind(launch, problem.device) for launch in shifted_launches(problem, planned)]
            return planned.chain.around(shifted_runner(problem, planned.pipeline.target, starts))
        left = planned.chain.problem
        start = self.machine.bind(launch_of(planned.pipeline, left), left.device)
        outer_steps, rounding = planned.chain.split_at_rounding()
        kernels = rounding and kernels_for(left.device, (rounding.problem.m, left.k))
        if rounding and kernels and (writer := kernels.scratch_writer(rounding)):
            return outer_steps.around(_runner(start, left, writer))
        return planned.chain.around(_runner(start, left, None))


def _runner(start: Callable[..., None], problem: Problem, writer: ScratchWriter | None) -> Runner:
    """Passes the pointers in the order of OPERANDS. With a `writer`, it takes the A that has yet to be rounded."""
    has_a_scales, swaps = isinstance(problem.a, Quantized), problem.transposed

    def run(a: Any, b: QuantTensor, bias: Any, offsets: Any, out: Any, out_scales: int = 0) -> Any:
        if writer:
            scratch = a.new_empty(writer.length)
            a_data, a_scales = scratch.data_ptr(), 0
            if has_a_scales:
                a_scales = a_data + writer.scales_offset
                writer.start(a.data_ptr(), a_data, a_scales)
            else:
                writer.start(a.data_ptr(), a_data)
        elif has_a_scales:
            a_data, a_scales = a.data.data_ptr(), a.scales.data_ptr()
        else:
            a_data, a_scales = a.data_ptr(), 0
        b_data, b_scales = b.data.data_ptr(), b.scales.data_ptr()
        if swaps:
            a_data, a_scales, b_data, b_scales = b_data, b_scales, a_data, a_scales
        start(
            a_data,
            a_scales,
            b_data,
            b_scales,
            0 if b.zeros is None else b.zeros.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if offsets is None else offsets.data_ptr(),
            out.data_ptr(),
            out_scales,
        )
        return out

    if not problem.out_quant:
        return run
    output = QuantizedOutput((problem.m, problem.out_columns), problem.out_quant, problem.device)

    def run_and_quantize(a: Any, b: QuantTensor, bias: Any, offsets: Any, out: None) -> QuantTensor:
        result = output.allocate(beside=b.data)
        run(a, b, bias, offsets, result.data, result.scales.data_ptr())
        return result

    return run_and_quantize
