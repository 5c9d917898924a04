"""Computes again the outputs whose weights did not fit fp16; see include/ck_bquant/numeric/fp16_window.hpp."""

import ctypes

from ck_bquant.formats.descriptions import Array
from ck_bquant.gpu.gemm.config import Config
from ck_bquant.gpu.gemm.operands import KernelProblem, Sizes
from ck_bquant.gpu.gemm.pipelines.portable import Portable
from ck_bquant.gpu.structs import Packed
from ck_bquant.gpu.target import Target
from ck_bquant.plan.launches import Buffer, Plan
from ck_bquant.plan.operands import GemmOperands
from ck_bquant.plan.problem import Problem

_CONFIG = Config(Portable.name, 64, 64, 32, 4)
_BLOCKS_PER_SM = 4


class _Args(ctypes.Structure):
    _fields_ = (("flags", ctypes.c_void_p),)


class _Doubted(Portable):
    dense_scheduler = "DoubtedScheduler"

    @property
    def headers(self) -> tuple[str, ...]:
        return (*super().headers, "gemm/doubted_scheduler")

    def blocks(self, sizes: Sizes) -> int:
        """Few, as they seldom have anything to do."""
        return min(super().blocks(sizes), self.target.multiprocessors * _BLOCKS_PER_SM)


def append_doubted(plan: Plan, problem: Problem, operands: GemmOperands, flags: Buffer[Array], target: Target) -> None:
    pipeline = _Doubted(KernelProblem.of(problem), _CONFIG, target)
    schedule = Packed.of(_Args(), flags=flags.address()) + pipeline.schedule(Sizes.of(problem))
    plan.launches.append(pipeline.launch(problem, operands, schedule))
