"""The Backend for any machine that runs our GPU kernels."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Protocol

import torch

from ck_bquant.backends import Explanation, Runner
from ck_bquant.formats import Element
from ck_bquant.gpu.instance import instance_of, launch_of
from ck_bquant.gpu.launch import Launch
from ck_bquant.gpu.operands import TUNED_BLOCK_K
from ck_bquant.gpu.planner import plan
from ck_bquant.gpu.shuffle import FragmentShuffle
from ck_bquant.gpu.target import Target
from ck_bquant.packing import Shuffle
from ck_bquant.problem import Problem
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
        planned = plan(problem, self.machine.target(problem.device), config)
        start = self.machine.bind(launch_of(planned.pipeline, planned.problem), problem.device)
        scratch_pitch = planned.problem.a.strides[0] if planned.copies_a else None

        def run(a: torch.Tensor, b: QuantTensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
            if scratch_pitch:
                a = a.new_empty((*a.shape[:-1], scratch_pitch))[..., : a.shape[-1]].copy_(a)
            start(
                a.data_ptr(),
                b.data.data_ptr(),
                b.scales.data_ptr(),
                0 if b.zeros is None else b.zeros.data_ptr(),
                0 if bias is None else bias.data_ptr(),
                out.data_ptr(),
            )

        return run

    def warm(self, problem: Problem, max_m: int) -> None:
        """Compiles and loads every kernel that this problem needs for M from 1 to `max_m`."""
        target = self.machine.target(problem.device)
        problems = (replace(problem, m=m) for m in range(1, max_m + 1))
        by_instance = {instance_of(plan(each, target, None).pipeline): each for each in problems}
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda each: self.prepare(each, None), by_instance.values()))
