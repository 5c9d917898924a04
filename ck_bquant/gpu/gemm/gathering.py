"""Act-order for one token, in the GEMM's own kernel; see include/ck_bquant/gemm/decode/gathering.hpp."""

import ctypes
from dataclasses import dataclass, replace
from typing import Any

import torch

from ck_bquant.base.arithmetic import round_up
from ck_bquant.formats.descriptions import Array, Strided
from ck_bquant.gpu.gemm.operands import Sizes
from ck_bquant.gpu.gemm.pipelines.decode import Decode
from ck_bquant.gpu.gemm.planner import Choice
from ck_bquant.gpu.structs import Packed
from ck_bquant.plan.backend import output_of
from ck_bquant.plan.launches import Buffer, Plan
from ck_bquant.plan.operands import GemmOperands

_COLUMN_STEP = 2048
_MOST_GATHERED = 1 << 15
"""Values on one multiprocessor. Each block gathers the whole token, so with more, a launch of its own costs less."""


class _Order(ctypes.Structure):
    _fields_ = (("order", ctypes.c_void_p),)


@dataclass(frozen=True)
class _GatheringDecode(Decode):
    columns: int

    @property
    def scheduler(self) -> str:
        return f"decode::Gathering<{self.columns}>::Scheduler"

    @property
    def shared_bytes(self) -> int:
        return super().shared_bytes + 2 * (self.columns + 8)


def append_gathering(plan: Plan, choice: Choice, operands: GemmOperands, order: Buffer[Array]) -> Buffer[Any] | None:
    """In place of `choice`. None, and nothing appended, if the columns are better gathered first."""
    plain, problem = choice.pipeline, choice.chain.problem
    if (
        type(plain) is not Decode
        or choice.chain.steps
        or (problem.m, plain.config.m, plain.problem.token_bytes) != (1, 1, 2)
    ):
        return None
    sizes, target = Sizes.of(problem), plain.target
    is_worth_it = plain.blocks(sizes) * problem.k <= _MOST_GATHERED * target.multiprocessors
    if not is_worth_it or order.holds.layout != Strided(torch.int32, (1,)):
        return None
    pipeline = _GatheringDecode(plain.problem, plain.config, target, round_up(problem.k, _COLUMN_STEP))
    if pipeline.fault():
        return None
    out = output_of(plan, problem, operands)
    schedule = plain.schedule(sizes) + Packed.of(_Order(), order=order.address())
    plan.launches.append(pipeline.launch(problem, replace(operands, out=out), schedule))
    return out
