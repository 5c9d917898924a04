"""The buffers of a GEMM and of a layer of experts."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any

from ck_bquant.formats.descriptions import Array, Quantized, Strided
from ck_bquant.plan.experts import INPUT_SCALES, Experts
from ck_bquant.plan.launches import Buffer
from ck_bquant.plan.problem import Problem


@dataclass(frozen=True)
class GemmOperands:
    a: Buffer[Any]
    b: Buffer[Quantized]
    """Launches read it by address, so the caller may pass the weight or its transpose."""
    bias: Buffer[Array] | None
    offsets: Buffer[Array] | None
    out: Buffer[Any] | None = None
    """None for a new one."""

    @staticmethod
    def given(problem: Problem, *, has_out: bool = False) -> GemmOperands:
        """As the inputs GEMM_INPUTS of a plan."""
        return GemmOperands(
            Buffer("a", problem.shaped_a),
            Buffer("b", problem.b),
            _optional("bias", problem.bias, *problem.b.shape[:-2], problem.n),
            _optional("offsets", problem.offsets, problem.groups),
            _optional("out", problem.out if has_out else None, problem.m, problem.out_columns),
        )


@dataclass(frozen=True)
class MoeOperands:
    gate_up: Buffer[Quantized]
    down: Buffer[Quantized]
    x: Buffer[Array]
    ids: Buffer[Array]
    weights: Buffer[Array]
    gate_up_bias: Buffer[Array] | None
    down_bias: Buffer[Array] | None
    expert_map: Buffer[Array] | None
    gate_up_input_scale: Buffer[Array] | None
    down_input_scale: Buffer[Array] | None

    @staticmethod
    def given(experts: Experts, x: Array, ids: Array, weights: Array) -> MoeOperands:
        """As the inputs MOE_INPUTS of a plan."""
        return MoeOperands(
            Buffer("gate_up", experts.gate_up),
            Buffer("down", experts.down),
            Buffer("x", x),
            Buffer("ids", ids),
            Buffer("weights", weights),
            _optional("gate_up_bias", experts.gate_up_bias, experts.count, experts.gate_up.shape[2]),
            _optional("down_bias", experts.down_bias, experts.count, experts.hidden),
            Buffer("expert_map", experts.expert_map) if experts.expert_map else None,
            *(map(Buffer, INPUT_SCALES, experts.input_scales) if experts.input_scales else (None, None)),
        )

    def of_gate_up(self, rows: Buffer[Any], offsets: Buffer[Array] | None) -> GemmOperands:
        return GemmOperands(rows, self.gate_up, self.gate_up_bias, offsets)

    def of_down(self, rows: Buffer[Any], offsets: Buffer[Array] | None) -> GemmOperands:
        return GemmOperands(rows, self.down, self.down_bias, offsets)


GEMM_INPUTS = tuple(field.name for field in fields(GemmOperands))
MOE_INPUTS = tuple(field.name for field in fields(MoeOperands))


def _optional(name: str, layout: Strided | None, *shape: int) -> Buffer[Array] | None:
    return Buffer(name, layout.shaped(*shape)) if layout else None
