"""The candidates of each kind of device."""

from __future__ import annotations

import contextlib
import itertools
import os
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Protocol

import torch

from ck_bquant import cpu
from ck_bquant.cpu import config as cpu_config
from ck_bquant.cpu.groups import one_group
from ck_bquant.cpu.native import PANEL_N
from ck_bquant.cpu.plan import make_plan
from ck_bquant.gpu import planner
from ck_bquant.gpu.backend import GpuBackend
from ck_bquant.gpu.cache import code_object
from ck_bquant.gpu.config import Config, Fusion
from ck_bquant.gpu.cuda import CudaMachine
from ck_bquant.gpu.launch import Instance
from ck_bquant.gpu.warmup import launches_of
from ck_bquant.packing import ceil_div
from ck_bquant.problem import Problem
from ck_bquant.tuning.operands import problem_of
from ck_bquant.tuning.shapes import Shape

_FAMILY_FACTOR = 1.5
"""The best of each family is timed first if its estimate is within this factor of the least."""
_HOPELESS_FACTOR = 2.5
"""Beyond this factor of the least estimate, only an exhaustive search times a config."""
_RASTERS = (1, 2, 4, 16, 32)
_PREFETCH_DEPTHS = (0, 256, 512, 1024, 2048, 4096)
_LONGEST_WITH_PREFETCH_US = 60
"""Beyond this, the microsecond that a prefetch can save is lost in the noise."""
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
    return GpuSpace(
        GpuBackend(CudaMachine()), device, gpu.total_memory, str(gpu.uuid), (gpu.major, gpu.minor) >= (8, 9)
    )


class GpuSpace:
    def __init__(
        self, backend: GpuBackend, device: torch.device, memory_bytes: int, lock_name: str, has_fast_fp8: bool
    ) -> None:
        self._backend, self._device, self._target = backend, device, backend.machine.target(device)
        self.name = planner.device_name(self._target)
        self.memory_bytes, self.lock_name, self.has_fast_fp8 = memory_bytes, lock_name, has_fast_fp8
        # The compiler releases the GIL. One core is left for the process that times.
        self._compilers = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
        self._builds: dict[Instance, Future[object]] = {}

    def problem(self, shape: Shape) -> Problem:
        return problem_of(shape, self._backend.choose_shuffle, self._device)

    def default(self, problem: Problem) -> str:
        return str(planner.untuned_plan(problem, self._target).pipeline.config)

    def candidates(self, problem: Problem, most: int | None) -> list[str]:
        plans = planner.all_plans(problem, self._target)
        ranked = sorted(((plan.estimate_us, plan.pipeline.config) for plan in plans), key=lambda pair: pair[0])
        if most is None:
            return [str(config) for _, config in ranked]
        # The cost model errs most between families, so the best of each that is in reach goes before the rest.
        least = ranked[0][0]
        families: dict[object, Config] = {}
        for estimate, c in ranked:
            if estimate <= _FAMILY_FACTOR * least:
                families.setdefault((c.pipeline, c.fusion, c.split_k, c.multicast, c.waves), c)
        hopeful = [config for estimate, config in ranked if estimate <= _HOPELESS_FACTOR * least]
        chosen = list(dict.fromkeys([*list(families.values())[: most // 2], *hopeful]))[:most]
        return [str(config) for config in hopeful if config in chosen]

    def variants(self, problem: Problem, config: str, us: float) -> list[str]:
        c = Config.parse(config)
        variants = []
        if not problem.offsets and c.pipeline != "decode":
            m_tiles = ceil_div(problem.n if Fusion.swap in c.fusion else problem.m, c.m)
            heights = {min(raster, m_tiles) for raster in _RASTERS} - {min(c.raster, m_tiles)}
            variants += [replace(c, raster=height) for height in sorted(heights)]
        if not problem.offsets and c.pipeline != "portable" and us < _LONGEST_WITH_PREFETCH_US:
            variants += [replace(c, prefetch_k=depth) for depth in _PREFETCH_DEPTHS if depth <= problem.k // c.split_k]
        return [str(variant) for variant in variants]

    def build(self, problem: Problem, config: str) -> list[Future[object]]:
        planned = planner.plan_with(problem, self._target, Config.parse(config), "a candidate")
        instances = [launch.instance for launch in launches_of(problem, planned)]
        for instance in instances:
            if instance not in self._builds:
                self._builds[instance] = self._compilers.submit(self._compile, instance)
        return [self._builds[instance] for instance in instances]

    def close(self) -> None:
        self._compilers.shutdown(cancel_futures=True)

    def _compile(self, instance: Instance) -> None:
        code_object(instance, self._target.arch)  # the worker finds it in the disk cache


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
        return problem_of(shape, cpu.choose_shuffle, torch.device("cpu"))

    def default(self, problem: Problem) -> str:
        return cpu.instruction_sets()[0]

    def candidates(self, problem: Problem, most: int | None) -> list[str]:
        dense = cpu.lowered(problem).problem
        usual = make_plan(one_group(dense, ceil_div(problem.m, problem.groups)), None, self._threads)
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
