"""A validated GEMM, without its data: what back ends plan from."""

from __future__ import annotations

from dataclasses import dataclass, fields
from functools import cached_property

import torch

from ck_bquant.formats import Element
from ck_bquant.packing import Shuffle

ALIGNMENT = 16
"""The bytes of the widest access that any kernel needs aligned."""


@dataclass(frozen=True)
class Strided:
    """A dense operand. Strides count elements."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    aligned: bool = True
    """Whether the first element lies on a multiple of ALIGNMENT."""

    @staticmethod
    def of(tensor: torch.Tensor) -> Strided:
        return Strided(tensor.dtype, tensor.stride(), tensor.data_ptr() % ALIGNMENT == 0)


@dataclass(frozen=True)
class Quantized:
    """A quantized operand; the fields are those of its QuantTensor."""

    element: Element
    shape: tuple[int, ...]
    block: tuple[int, int]
    packed_axis: int
    shuffle: Shuffle | None
    data: Strided
    scales: Strided
    zeros: Strided | None
    device: torch.device

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    def __hash__(self) -> int:
        # Every call looks its plan up by this.
        return self._hash


@dataclass(frozen=True)
class Problem:
    """out[m, n] = a[m, k] x b[k, n] + bias[n]."""

    m: int
    a: Strided
    b: Quantized
    bias: Strided | None
    out: Strided

    @property
    def k(self) -> int:
        return self.b.shape[-2]

    @property
    def n(self) -> int:
        return self.b.shape[-1]

    @property
    def device(self) -> torch.device:
        return self.b.device
