"""The eight row-major and column-major layouts of A, B and BQ (B's scales)."""

import itertools

import torch

from ck_bquant.tensor import QuantTensor

LAYOUTS = tuple("".join(letters) for letters in itertools.product("RC", repeat=3))
"""One letter each for A [M, K], B [K, N] and BQ: R is row-major, C column-major."""


def lay_out(a: torch.Tensor, b: QuantTensor, layout: str) -> tuple[torch.Tensor, QuantTensor]:
    """Operands equal to `a` [M, K] and `b` [K, N], stored in `layout`. What lies that way already is not copied.

    Four-bit codes pair up along the contiguous axis: N for a row-major B, K for a column-major one.
    Zeros follow the scales.
    """
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}; expected one of {', '.join(LAYOUTS)}")
    a_order, b_order, grid_order = tuple(layout)
    stored = b.plain() if b_order == "R" else b.mT.plain().mT
    return _ordered(a, a_order), QuantTensor(
        stored.data,
        _ordered(b.scales, grid_order),
        element=b.element,
        block=b.block,
        shape=b.shape,
        zeros=None if b.zeros is None else _ordered(b.zeros, grid_order),
    )


def _ordered(matrix: torch.Tensor, order: str) -> torch.Tensor:
    return matrix.contiguous() if order == "R" else matrix.mT.contiguous().mT
