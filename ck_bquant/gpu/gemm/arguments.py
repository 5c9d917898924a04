"""The arguments that all GEMM kernels take, field for field as GemmArgs in include/ck_bquant/gemm/problem.hpp."""

import ctypes

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.formats.descriptions import Quantized
from ck_bquant.gpu.structs import Packed, TensorView
from ck_bquant.plan.operands import GemmOperands
from ck_bquant.plan.problem import Problem


class _GroupStrides(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("b", "scales", "zeros", "bias", "outer_scales"))


class GemmArgs(ctypes.Structure):
    _fields_ = (
        *((name, TensorView) for name in ("a", "a_scales", "b", "scales", "zeros", "bias", "out", "out_scales")),
        ("outer_scales", TensorView),
        ("group_strides", _GroupStrides),
        *((name, ctypes.c_int32) for name in ("m", "k", "n", "prefetch_k")),
    )


def gemm_arguments(problem: Problem, operands: GemmOperands, halves: int, prefetch_k: int) -> Packed:
    """The operands are the caller's, even where the problem has them swapped."""
    b, out_quant, out = problem.b, problem.out_quant, operands.out
    assert out is not None
    stacks = (b.data, b.scales, b.zeros, problem.bias, b.outer_scales)
    struct = GemmArgs(
        a=TensorView.of(problem.a_data),
        a_scales=TensorView.of(problem.a.scales if isinstance(problem.a, Quantized) else None),
        b=TensorView.of(b.data, transpose=not b.shuffle),
        scales=TensorView.of(b.scales, transpose=True),
        zeros=TensorView.of(b.zeros, transpose=True),
        bias=TensorView.of_row(problem.bias),
        out=TensorView.of(problem.out),
        out_scales=TensorView(None, ceil_div(problem.out_columns, out_quant.block[1]) if out_quant else 0, 1),
        outer_scales=TensorView.of_row(b.spread_outer_scales),
        group_strides=_GroupStrides(*(stack.strides[0] if stack and problem.offsets else 0 for stack in stacks)),
        m=problem.m,
        k=problem.k,
        n=problem.n // halves,
        prefetch_k=prefetch_k,
    )
    first, second = (operands.b, operands.a) if problem.transposed else (operands.a, operands.b)
    return Packed.of(
        struct,
        a=first.address(),
        a_scales=first.address("scales"),
        b=second.address(),
        scales=second.address("scales"),
        zeros=second.address("zeros"),
        bias=operands.bias.address() if operands.bias else None,
        out=out.address(),
        out_scales=out.address("scales"),
        outer_scales=second.address("outer_scales"),
    )
