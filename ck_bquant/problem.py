"""A validated GEMM, without its data: what back ends plan from."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

import torch

from ck_bquant.activations import Activation
from ck_bquant.formats import ELEMENTS, Element
from ck_bquant.packing import ALIGNMENT, Shuffle, grid_shape, packed_shape
from ck_bquant.scheme import Scheme


@dataclass(frozen=True)
class Strided:
    """A dense operand. Strides count elements."""

    dtype: torch.dtype
    strides: tuple[int, ...]
    aligned: bool = True
    """Whether the first element lies on a multiple of ALIGNMENT."""

    @staticmethod
    def of(tensor: torch.Tensor) -> Strided:
        if tensor.is_neg():  # as `z.conj().imag` is: its memory holds the other sign
            raise ValueError(f"the tensor of shape {tuple(tensor.shape)} is negated lazily; expected its resolve_neg()")
        return Strided(tensor.dtype, tensor.stride(), tensor.data_ptr() % ALIGNMENT == 0)

    @staticmethod
    def row_major(shape: Sequence[int], dtype: torch.dtype) -> Strided:
        """A new tensor."""
        return Strided(
            dtype, tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
        )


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

    @staticmethod
    def made_by(scheme: Scheme, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Quantized:
        """What `quantize` returns for an input of `dtype`."""
        element, grid = ELEMENTS[scheme.element], grid_shape(shape, scheme.block)
        return Quantized(
            element=element,
            shape=tuple(shape),
            block=scheme.block,
            packed_axis=-1,
            shuffle=None,
            data=Strided.row_major(packed_shape(shape, element), element.stored_dtype),
            scales=Strided.row_major(grid, scheme.scale_dtype or dtype),
            zeros=Strided.row_major(grid, torch.uint8) if scheme.zero_point else None,
            device=device,
        ).interned()

    def transposed(self) -> Quantized:
        """Of a matrix that has no zeros and is not shuffled."""
        data, scales = (replace(part, strides=part.strides[::-1]) for part in (self.data, self.scales))
        return replace(
            self,
            shape=self.shape[::-1],
            block=self.block[::-1],
            packed_axis=-3 - self.packed_axis,
            data=data,
            scales=scales,
        )

    def interned(self) -> Quantized:
        """The one object for all equal descriptions, so that a lookup need not compare their fields."""
        return _first_equal(self)

    @cached_property
    def tensor_fields(self) -> dict[str, object]:
        """Those of a QuantTensor that are not tensors."""
        return {
            "element": self.element.name,
            "block": self.block,
            "shape": torch.Size(self.shape),
            "shuffle": self.shuffle,
            "packed_axis": self.packed_axis,
        }

    @cached_property
    def _hash(self) -> int:
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    def __hash__(self) -> int:
        # Every call looks its plan up by this.
        return self._hash


@lru_cache(maxsize=1 << 15)
def _first_equal(description: Quantized) -> Quantized:
    return description


@dataclass(frozen=True)
class Problem:
    """out = activation(a[m, k] x b[k, n] + bias[n]). With `offsets`, b and bias have a leading axis of groups."""

    m: int
    a: Strided | Quantized
    b: Quantized
    bias: Strided | None
    out: Strided
    """Under `out_quant`, the values before they are quantized; they may never reach memory."""
    a_quant: Scheme | None = None
    activation: Activation | None = None
    out_quant: Scheme | None = None
    offsets: Strided | None = None
    transposed: bool = False
    """The product is written as the transpose of `out`, and `bias` follows its rows."""

    @property
    def k(self) -> int:
        return self.b.shape[-2]

    @property
    def n(self) -> int:
        return self.b.shape[-1]

    @property
    def out_columns(self) -> int:
        if self.transposed:
            return self.m
        return self.n // 2 if self.activation and self.activation.is_gated else self.n

    @property
    def groups(self) -> int:
        return self.b.shape[0] if self.offsets else 1

    @property
    def a_data(self) -> Strided:
        return self.a.data if isinstance(self.a, Quantized) else self.a

    @property
    def device(self) -> torch.device:
        return self.b.device

    def with_rows(self, m: int) -> Problem:
        return replace(self, m=m, a=replace(self.a, shape=(m, self.k)) if isinstance(self.a, Quantized) else self.a)
