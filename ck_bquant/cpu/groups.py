"""A grouped GEMM on the CPU: one dense GEMM for each group."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ck_bquant.formats.descriptions import Quantized, Strided
from ck_bquant.plan.problem import Problem
from ck_bquant.tensor import QuantTensor


def one_group(problem: Problem, rows: int) -> Problem:
    """The dense problem of a group with `rows` rows. Where a group starts is not known, so nothing is aligned."""
    if not problem.offsets:
        return problem.with_rows(rows)
    b = problem.b
    parts: dict[str, Any] = {name: _inner(part.layout) for name, part in b.parts.items()}
    matrix = replace(b, shape=b.shape[1:], **parts)
    a = problem.a if isinstance(problem.a, Quantized) else replace(problem.a, aligned=False)
    out = replace(problem.out, aligned=False)
    return Problem(rows, a, matrix, problem.bias and _inner(problem.bias), out).with_rows(rows)


def run_each_group(
    run: Callable[..., None],
    a: torch.Tensor | QuantTensor,
    b: QuantTensor,
    bias: torch.Tensor | None,
    offsets: torch.Tensor,
    out: torch.Tensor,
) -> None:
    """`run` takes a group's count of rows, and then its a, a's scales or None, b, bias and out."""
    begin = 0
    values, scales = (a.data, a.scales.expand(len(out), -1)) if isinstance(a, QuantTensor) else (a, None)
    for group, offset in enumerate(offsets.tolist()):
        end = min(max(offset, begin), len(out))
        if end > begin:
            group_bias = bias if bias is None or bias.ndim == 1 else bias[group]
            group_scales = None if scales is None else scales[begin:end]
            run(end - begin, values[begin:end], group_scales, b[group], group_bias, out[begin:end])
        begin = end
    out[begin:].zero_()


def _inner(stack: Strided) -> Strided:
    return Strided(stack.dtype, stack.strides[1:], aligned=False)
