"""The candidates of each kind of device."""

from __future__ import annotations

import contextlib
import itertools
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import torch

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.cpu import config as cpu_config
from ck_bquant.cpu.backend import CpuBackend, lowered
from ck_bquant.cpu.groups import one_group
from ck_bquant.cpu.native import PANEL_N, instruction_sets
from ck_bquant.cpu.tiling import tiling_of
from ck_bquant.gpu.backend import GpuBackend, instances_of
from ck_bquant.gpu.gemm import planner
from ck_bquant.gpu.gemm.config import Config
from ck_bquant.gpu.gemm.operands import Sizes
from ck_bquant.gpu.jit.cache import code_object
from ck_bquant.gpu.jit.driver import CudaMachine
from ck_bquant.gpu.jit.launch import Instance
from ck_bquant.plan.problem import Problem
from ck_bquant.tuning.operands import problem_of
from ck_bquant.tuning.shapes import Shape

_FAMILY_FACTOR = 1.5
"""The best of each family is timed first if its estimate is within this factor of the least."""
_HOPELESS_FACTOR = 2.5
"""Beyond this factor of the least estimate, only an exhaustive search times a config."""
_TASK_ROWS = (16, 32, 64, 128, 256, 512)
_TASK_PANELS = (1, 2, 4, 8)


class Space(Protocol):
    name: str
    """The device, as tuned tables call it."""
    memory_bytes: int
    lock_name: str
    """The same for all sweeps that would disturb each other's timings."""
    has_fast_fp8: bool

    def problem(self, shape: Shape) -> Problem: ...

    def default(self, problem: Problem) -> str:
        """The untuned choice."""

    def candidates(self, problem: Problem, most: int | None) -> list[str]:
        """The most promising first; all that are legal if `most` is None."""

    def variants(self, problem: Problem, config: str, us: float) -> list[str]:
        """Neighbours of a leader that need no compiling."""

    def build(self, problem: Problem, config: str) -> list[Future[object]]:
        """Starts compiling. Raises ValueError for a config that is not legal."""

    def close(self) -> None: ...


def space_for(device: torch.device) -> Space:
    if device.type == "cpu":
        return CpuSpace()
    gpu = torch.cuda.get_device_properties(device)
    backend = GpuBackend(device, CudaMachine.of(device))
    return GpuSpace(backend, gpu.total_memory, str(gpu.uuid), bool(backend.target.fp8_elements))


class GpuSpace:
    def __init__(self, backend: GpuBackend, memory_bytes: int, lock_name: str, has_fast_fp8: bool) -> None:
        self._backend, self._target = backend, backend.target
        self.name = self._target.name
        self.memory_bytes, self.lock_name, self.has_fast_fp8 = memory_bytes, lock_name, has_fast_fp8
        # The compiler releases the GIL. One core is left for the process that times.
        self._compilers = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
        self._builds: dict[Instance, Future[object]] = {}

    def problem(self, shape: Shape) -> Problem:
        return problem_of(shape, self._backend)

    def default(self, problem: Problem) -> str:
        return str(planner.choose(problem, self._target, reads_tables=False).pipeline.config)

    def candidates(self, problem: Problem, most: int | None) -> list[str]:
        choices = planner.all_choices(problem, self._target)
        ranked = sorted(((each.estimate_us, each.pipeline.config) for each in choices), key=lambda pair: pair[0])
        if most is None:
            return [str(config) for _, config in ranked]
        # The cost model errs most between families, so the best of each that is in reach goes before the rest.
        least = ranked[0][0]
        families: dict[object, Config] = {}
        for estimate, c in ranked:
            if estimate <= _FAMILY_FACTOR * least:
                families.setdefault((c.pipeline, c.route, c.split_k, c.multicast, c.waves), c)
        hopeful = [config for estimate, config in ranked if estimate <= _HOPELESS_FACTOR * least]
        chosen = list(dict.fromkeys([*list(families.values())[: most // 2], *hopeful]))[:most]
        return [str(config) for config in hopeful if config in chosen]

    def variants(self, problem: Problem, config: str, us: float) -> list[str]:
        choice = planner.choose(problem, self._target, config)
        return [str(each) for each in choice.pipeline.variants(Sizes.of(choice.chain.problem), us)]

    def build(self, problem: Problem, config: str) -> list[Future[object]]:
        instances = instances_of([self._backend.gemm_plan(problem, config)])
        for instance in instances:
            if instance not in self._builds:
                self._builds[instance] = self._compilers.submit(self._compile, instance)
        return [self._builds[instance] for instance in instances]

    def close(self) -> None:
        self._compilers.shutdown(cancel_futures=True)

    def _compile(self, instance: Instance) -> None:
        code_object(instance, self._target.build)  # the worker finds it in the disk cache


class CpuSpace:
    """The instruction set stays the planner's, so tuning changes no bit of a result."""

    lock_name = "cpu"
    has_fast_fp8 = False

    def __init__(self) -> None:
        self._threads = torch.get_num_threads()
        self.name = cpu_config.device_name(self._threads)
        self.memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with contextlib.suppress(OSError, ValueError):
            self.memory_bytes = min(self.memory_bytes, int(Path("/sys/fs/cgroup/memory.max").read_text()))

    def problem(self, shape: Shape) -> Problem:
        return problem_of(shape, CpuBackend(torch.device("cpu")))

    def default(self, problem: Problem) -> str:
        return instruction_sets()[0]

    def candidates(self, problem: Problem, most: int | None) -> list[str]:
        dense = lowered(problem).problem
        usual = tiling_of(one_group(dense, ceil_div(problem.m, problem.groups)), None, self._threads)
        rows = {usual.task_rows, *(min(each, usual.m) for each in _TASK_ROWS)}
        panels = {usual.task_panels, *(min(each, ceil_div(problem.n, PANEL_N)) for each in _TASK_PANELS)}
        threads = {usual.threads, *(max(1, self._threads >> shift) for shift in range(3)), 1}
        usual_fuses, ranked = usual.task_rows <= usual.max_fused_rows, []
        for m, n, count, is_fused in itertools.product(sorted(rows), sorted(panels), sorted(threads), (True, False)):
            is_usual = (m, n, count, is_fused) == (usual.task_rows, usual.task_panels, usual.threads, usual_fuses)
            if (is_fused or m > 1) and not is_usual:
                config = cpu_config.CpuConfig(self.default(problem), m, n * PANEL_N, m if is_fused else 1, count)
                # With no model of the caches, the planner's own choice is the guide: the nearer, the more promising.
                ratios = (m / usual.task_rows, n / usual.task_panels, (count / usual.threads) ** 2)
                distance = sum(max(each, 1 / each) for each in ratios) + (is_fused != (m <= usual.max_fused_rows))
                ranked.append((distance, str(config)))
        return [config for _, config in sorted(ranked)][:most]

    def variants(self, problem: Problem, config: str, us: float) -> list[str]:
        return []

    def build(self, problem: Problem, config: str) -> list[Future[object]]:
        cpu_config.CpuConfig.parse(config)
        return []

    def close(self) -> None:
        pass
