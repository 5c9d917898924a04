"""Tensors without their data: all that a plan depends on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache

import torch

from ck_bquant.formats.elements import Element
from ck_bquant.formats.packing import ALIGNMENT, Shuffle, grid_shape

GRIDS = ("scales", "zeros")
"""The tensors that have one value for each block."""
PARTS = ("data", *GRIDS, "outer_scales")
"""The tensors of a quantized operand. The last two may be None."""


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
        _check_memory(tensor)
        return Strided(tensor.dtype, tensor.stride(), tensor.data_ptr() % ALIGNMENT == 0)

    @staticmethod
    def row_major(shape: Sequence[int], dtype: torch.dtype) -> Strided:
        """A new tensor."""
        return Strided(
            dtype, tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))
        )

    def transposed(self) -> Strided:
        return replace(self, strides=_swapped(self.strides))

    def shaped(self, *shape: int) -> Array:
        return Array(shape, self)


@dataclass(frozen=True)
class Array:
    """A dense tensor."""

    shape: tuple[int, ...]
    layout: Strided

    @staticmethod
    def of(tensor: torch.Tensor) -> Array:
        return Array(tuple(tensor.shape), Strided.of(tensor))

    @staticmethod
    def row_major(shape: Sequence[int], dtype: torch.dtype) -> Array:
        return Array(tuple(shape), Strided.row_major(shape, dtype))

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype

    @property
    def span_bytes(self) -> int:
        """From the start of its first element to the end of its last."""
        return span_of(self.shape, self.layout.strides) * self.dtype.itemsize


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
    outer_scales: Strided | None = None
    outer_axis: int | None = None
    """-1 or -2 if the outer scales differ along that axis; None if a matrix has at most one."""

    @cached_property
    def parts(self) -> dict[str, Array]:
        """Those of PARTS that it has."""
        data = data_shape(self.element, self.shape, self.packed_axis, self.shuffle)
        grid = grid_shape(self.shape, self.block)
        shapes = data, grid, grid, outer_shape(self.shape, self.outer_axis)
        layouts = {name: (getattr(self, name), shape) for name, shape in zip(PARTS, shapes, strict=True)}
        return {name: layout.shaped(*shape) for name, (layout, shape) in layouts.items() if layout}

    @property
    def spread_outer_scales(self) -> Strided | None:
        """As one for each value, so with a stride of 0 along an axis where they do not differ."""
        if not (outer := self.outer_scales):
            return None
        strides = (outer.strides[axis] * (axis == self.outer_axis) for axis in (-2, -1))
        return replace(outer, strides=(*outer.strides[:-2], *strides))

    @cached_property
    def key(self) -> object:
        """Stands for an interned description in the memo, and is hashed without a call into Python."""
        return object()

    @cached_property
    def part_layouts(self) -> tuple[object, ...]:
        """The dtype, shape and strides of each part."""
        return tuple(each for part in self.parts.values() for each in (part.dtype, part.shape, part.layout.strides))

    @cached_property
    def transposed(self) -> Quantized:
        """That of its QuantTensor's `.mT`."""
        parts = {
            name: part.layout.transposed() for name, part in self.parts.items() if name != "data" or not self.shuffle
        }
        axes = {"shape": _swapped(self.shape), "block": self.block[::-1], "packed_axis": -3 - self.packed_axis}
        outer_axis = self.outer_axis and -3 - self.outer_axis
        return replace(self, **parts, **axes, outer_axis=outer_axis).interned()  # type: ignore[arg-type]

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
        return self._hash


def data_shape(element: Element, shape: Sequence[int], packed_axis: int, shuffle: Shuffle | None) -> tuple[int, ...]:
    rows = tuple(shape) if packed_axis == -1 else _swapped(tuple(shape))
    if shuffle:
        return shuffle.packed_shape(rows)
    return element.packed_shape(rows) if packed_axis == -1 else _swapped(element.packed_shape(rows))


def outer_shape(shape: Sequence[int], axis: int | None) -> tuple[int, ...]:
    """Of the outer scales that differ along `axis`."""
    return (*shape[:-2], shape[-2] if axis == -2 else 1, shape[-1] if axis == -1 else 1)


def outer_axis_of(outer_scales: torch.Tensor | None) -> int | None:
    if outer_scales is None or outer_scales.ndim < 2:
        return None
    return -2 if outer_scales.shape[-2] != 1 else -1 if outer_scales.shape[-1] != 1 else None


@lru_cache(maxsize=1 << 12)
def _first_equal(description: Quantized) -> Quantized:
    return description


def span_of(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum(stride * (size - 1) for stride, size in zip(strides, shape, strict=True))


def _swapped(axes: tuple[int, ...]) -> tuple[int, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


def _check_memory(tensor: torch.Tensor) -> None:
    """A storage can be resized under its tensors, as FSDP does to free them."""
    span, held = span_of(tensor.shape, tensor.stride()), tensor.untyped_storage().nbytes()
    needed = (int(tensor.storage_offset()) + span) * tensor.itemsize
    if span and held < needed:
        raise ValueError(
            f"the {tensor.dtype} tensor of shape {tuple(tensor.shape)} has a storage of {held} bytes; "
            f"expected {needed}, so its memory has been freed"
        )
