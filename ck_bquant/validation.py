"""Checks a GEMM's arguments and describes them as a Problem."""

import math
from dataclasses import dataclass

import torch

from ck_bquant.checks import check_dtype, check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.problem import Problem, Strided
from ck_bquant.tensor import QuantTensor

MAX_EXTENT = 2**31 - 2**16
"""Kernels count rows and columns, rounded up to whole tiles, in 32 bits. Offsets have 64."""


@dataclass(frozen=True)
class Call:
    """A Problem, and how the caller's tensors become its matrices."""

    problem: Problem
    out_shape: tuple[int, ...]
    copies_a: bool
    """The batch axes of `a` do not flatten into one stride."""
    copies_out: bool


def describe(
    a: torch.Tensor,
    b: QuantTensor,
    bias: torch.Tensor | None,
    out_dtype: torch.dtype | None,
    out: torch.Tensor | None,
    config: str | None,
) -> Call:
    if not isinstance(b, QuantTensor):
        raise TypeError(f"b is a {type(b).__name__}; expected a QuantTensor (see quantize)")
    if b.ndim != 2:
        raise ValueError(f"b has shape {tuple(b.shape)}; expected a matrix [K, N]")
    k, n = b.shape
    check_tensor("a", a, ACTIVATION_DTYPES, device=b.device)
    if a.ndim == 0 or a.shape[-1] != k:
        raise ValueError(
            f"a has shape {tuple(a.shape)}; expected [..., {k}] for a weight with K = {k} and N = {n} "
            "(gemm takes it as [K, N], linear as [N, K])"
        )
    m = math.prod(a.shape[:-1])
    if max(m, n, k) > MAX_EXTENT:
        raise ValueError(f"M, N and K are {m}, {n} and {k}; expected at most {MAX_EXTENT} each")
    if bias is not None:
        check_tensor("bias", bias, ACTIVATION_DTYPES, shape=(n,), device=b.device)
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, ACTIVATION_DTYPES)
    if config is not None and not isinstance(config, str):
        raise TypeError(f"config is a {type(config).__name__}; expected a name such as explain(a, b).config")
    out_shape = (*a.shape[:-1], n)
    if out is not None:
        check_tensor("out", out, (out_dtype,) if out_dtype else ACTIVATION_DTYPES, shape=out_shape, device=b.device)
        _check_distinct_elements(out)
        out_dtype = out.dtype

    a_matrix = _as_matrix(a)
    out_matrix = None if out is None else _as_matrix(out)
    problem = Problem(
        m=m,
        a=a_matrix or Strided(a.dtype, (k, 1)),
        b=b.description,
        bias=None if bias is None else Strided.of(bias),
        out=out_matrix or Strided(out_dtype or a.dtype, (n, 1)),
    )
    return Call(problem, out_shape, copies_a=a_matrix is None, copies_out=out is not None and out_matrix is None)


def _as_matrix(tensor: torch.Tensor) -> Strided | None:
    """The tensor with its batch axes flattened, or None if that takes a copy."""
    columns = tensor.shape[-1]
    try:
        matrix = tensor.view(math.prod(tensor.shape[:-1]), columns) if tensor.ndim != 2 else tensor
    except RuntimeError:
        return None
    return Strided.of(matrix)


def _check_distinct_elements(out: torch.Tensor) -> None:
    span = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= span and out.numel():
            raise ValueError(f"out has strides {out.stride()}, so its elements overlap; expected distinct elements")
        span += stride * (size - 1)
