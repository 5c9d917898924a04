"""QuantTensor: codes, a grid of scales and a block shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import torch

from ck_bquant.base.checks import check_tensor, checked_block
from ck_bquant.base.modes import is_tracing
from ck_bquant.formats import ELEMENTS, SCALE_DTYPES, Element, element_named
from ck_bquant.formats.descriptions import GRIDS, PARTS, Quantized, Strided, data_shape, outer_axis_of, outer_shape
from ck_bquant.formats.packing import Shuffle, aligned_rows, copy_with_padding, grid_shape


class Operators:
    """What QuantTensor's methods need from the layers above it. Importing ck_bquant.ops fills them in."""

    dequantize: Callable[[QuantTensor, torch.dtype], torch.Tensor]
    indexed: Callable[[QuantTensor, object], QuantTensor]
    choose_shuffle: Callable[[Element, tuple[int, int], torch.device], Shuffle | None]


class QuantTensor:
    """A block-quantized matrix, or a stack of them, over the caller's memory.

    The fields are read-only. The tensors in them may be written, cast or replaced in place, and a call uses what they
    hold then.

    Args:
        data: The codes, as uint8 or the element's own dtype, with any strides. Codes of under eight bits are
            packed along whichever of the last two axes `shape` shows shortened, and else along the last.
        scales: One for each block, with any strides.
        element: The format of the codes, such as "int4" or "e4m3".
        block: The rows and columns that share a scale; -1 is a whole axis.
        shape: The logical shape; needed only for codes of under eight bits.
        zeros: uint8 codes in the shape of `scales`: value = (code - zero) x scale.
        outer_scales: A second factor in fp32, for each matrix, row or column: [..., 1, 1], [..., rows, 1] or
            [..., 1, columns].
    """

    data: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    outer_scales: torch.Tensor | None = None
    element: str
    block: tuple[int, int]
    shape: torch.Size
    shuffle: Shuffle | None
    """The order of `data` after `preshuffle()`; None while `data` is a plain strided tensor."""
    packed_axis: int
    """-1 or -2: the axis along which codes share bytes, or that `shuffle` takes for K."""

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        *,
        element: str,
        block: Sequence[int],
        shape: Sequence[int] | None = None,
        zeros: torch.Tensor | None = None,
        outer_scales: torch.Tensor | None = None,
    ) -> None:
        kind = element_named(element)
        block = checked_block(block)
        check_tensor("data", data, kind.dtypes)
        shape, packed_axis = _logical_shape(data, kind, shape)
        values = data, scales, zeros, outer_scales, element, block, shape, None, packed_axis
        for name, value in zip(_FIELDS, values, strict=True):
            object.__setattr__(self, name, value)
        self.check_parts()

    @staticmethod
    def described_by(
        description: Quantized,
        data: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None = None,
        outer_scales: torch.Tensor | None = None,
    ) -> QuantTensor:
        """For operators that made the parts themselves: nothing is checked."""
        tensor = object.__new__(QuantTensor)
        fields = tensor.__dict__
        fields.update(description.tensor_fields)
        fields["data"], fields["scales"], fields["zeros"] = data, scales, zeros
        state = data.data_ptr(), scales.data_ptr(), zeros is not None and zeros.data_ptr(), description.part_layouts
        if outer_scales is not None:
            fields["outer_scales"] = outer_scales
        fields["_kept"] = _Kept(state if outer_scales is None else (state, outer_scales.data_ptr()), description)
        return tensor

    @staticmethod
    def from_fields(**fields: object) -> QuantTensor:
        """Nothing is checked. torch.compile can trace this, which it cannot `vars()`."""
        tensor = object.__new__(QuantTensor)
        for name, value in fields.items():
            object.__setattr__(tensor, name, value)
        return tensor

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def outer_axis(self) -> int | None:
        """-1 or -2 if the outer scales differ along that axis; None if a matrix has at most one."""
        return outer_axis_of(self.outer_scales)

    @property
    def nbytes(self) -> int:
        """The size of all its tensors, padding included."""
        return sum(part.nbytes for part in self.parts().values())

    @property
    def mT(self) -> QuantTensor:  # noqa: N802
        """A view with the last two axes swapped."""
        if is_tracing():
            return self._transposed()
        kept = self._current()
        if kept.transposed is None:
            kept.description = kept.description or self._described()  # which names a part that has been freed
            kept.transposed = self._transposed()
        return kept.transposed

    def _transposed(self) -> QuantTensor:
        parts = {name: part.mT for name, part in self.parts().items() if name != "data" or not self.shuffle}
        return self.with_fields(
            **parts,
            block=self.block[::-1],
            shape=torch.Size((*self.shape[:-2], self.shape[-1], self.shape[-2])),
            packed_axis=-1 if self.packed_axis == -2 else -2,
        )

    @property
    def T(self) -> QuantTensor:  # noqa: N802
        if self.ndim != 2:
            raise ValueError(f".T was taken of shape {tuple(self.shape)}; expected a matrix (use .mT for a stack)")
        return self.mT

    def __getitem__(self, index: int | slice | EllipsisType | tuple[int | slice | EllipsisType, ...]) -> QuantTensor:
        """Whole matrices of a stack are a view. Slices of rows or columns are a plain copy with the same values."""
        return Operators.indexed(self, index)

    def codes(self) -> torch.Tensor:
        """The codes as uint8, one to a byte, in the logical shape."""
        if self.packed_axis == -2:
            return self.mT.codes().mT
        if self.shuffle:
            return self.shuffle.unpack(self.data, *self.shape[-2:])
        return ELEMENTS[self.element].unpack(self.data.view(torch.uint8), self.shape[-1])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values as a dense tensor."""
        return Operators.dequantize(self, dtype)

    def to(self, device: torch.device | str | int) -> QuantTensor:
        """This tensor on `device`. A shuffled one is shuffled anew for a device of another type."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; expected a device (use dequantize() for another dtype)")
        if self.shuffle and torch.device(device).type != self.device.type:
            return self.plain().to(device).preshuffle()
        return self.map_parts(lambda part: part.to(device))

    def preshuffle(self) -> QuantTensor:
        """An equal tensor, stored the way its device reads fastest."""
        if self.shuffle or self.device.type == "meta":
            return self
        return self.mT._shuffled_along_rows().mT if self._likely_k_axis() == -2 else self._shuffled_along_rows()

    def plain(self) -> QuantTensor:
        """An equal tensor whose tensors are all plain and row-major."""
        if self.shuffle or self.packed_axis == -2:
            data = ELEMENTS[self.element].pack(self.codes())
        else:
            data = self.data
        return self.with_fields(data=data, shuffle=None, packed_axis=-1).map_parts(torch.Tensor.contiguous)

    @property
    def description(self) -> Quantized:
        """All that a plan depends on, whichever operand this is, as its tensors are now."""
        kept = self._current()
        if kept.description is None:
            kept.description = self._described()
        return kept.description

    def check_parts(self) -> None:
        """Raises unless its tensors suit its other fields, since a kernel would read past the end of a small one."""
        element, data = ELEMENTS[self.element], self.data
        shape = data_shape(element, self.shape, self.packed_axis, self.shuffle)
        check_tensor("data", data, (torch.uint8,) if self.shuffle else element.dtypes, shape=shape)
        grid = grid_shape(self.shape, self.block)
        check_tensor("scales", self.scales, SCALE_DTYPES, shape=grid, device=data.device)
        if self.zeros is not None:
            if not element.takes_zeros:
                raise ValueError(
                    f"zeros were given for {self.element}; expected None, as only int2 to int6 and uint8 take them"
                )
            check_tensor("zeros", self.zeros, (torch.uint8,), shape=grid, device=data.device)
        if self.outer_scales is not None:
            check_tensor("outer_scales", self.outer_scales, (torch.float32,), device=data.device)
            if self.outer_scales.shape != outer_shape(self.shape, self.outer_axis):
                shapes = " or ".join(str(outer_shape(self.shape, axis)) for axis in (None, -2, -1))
                raise ValueError(f"outer_scales has shape {tuple(self.outer_scales.shape)}; expected {shapes}")

    def _current(self) -> _Kept:
        state, kept = self._state(), self.__dict__.get("_kept")
        if kept is None or kept.state != state:
            kept = self.__dict__["_kept"] = _Kept(state)
        return kept

    def _state(self) -> tuple[object, ...]:
        """What changes when a part is cast, resized, freed or given other memory. Every call pays for reading it."""
        data, scales, zeros = self.data, self.scales, self.zeros
        layouts: tuple[object, ...] = data.dtype, data.shape, data.stride(), scales.dtype, scales.shape, scales.stride()
        if zeros is not None:
            layouts += zeros.dtype, zeros.shape, zeros.stride()
        if (outer := self.outer_scales) is not None:
            layouts += outer.dtype, outer.shape, outer.stride()
        state = data.data_ptr(), scales.data_ptr(), zeros is not None and zeros.data_ptr(), layouts
        return state if outer is None else (state, outer.data_ptr())

    def _described(self) -> Quantized:
        self.check_parts()
        return Quantized(
            element=ELEMENTS[self.element],
            shape=tuple(self.shape),
            block=self.block,
            packed_axis=self.packed_axis,
            shuffle=self.shuffle,
            data=Strided.of(self.data),
            scales=Strided.of(self.scales),
            zeros=None if self.zeros is None else Strided.of(self.zeros),
            device=self.device,
            outer_scales=None if self.outer_scales is None else Strided.of(self.outer_scales),
            outer_axis=self.outer_axis,
        ).interned()

    def __repr__(self) -> str:
        return (
            f"QuantTensor({self.element}, shape={tuple(self.shape)}, block={self.block}, scales={self.scales.dtype}, "
            f"zeros={self.zeros is not None}, {'' if self.outer_scales is None else 'outer_scales=True, '}"
            f"shuffled={self.shuffle is not None}, device={self.device})"
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"QuantTensor.{name} is read-only; write into its tensors or make a new QuantTensor")

    def __deepcopy__(self, memo: dict[int, object]) -> QuantTensor:
        return self.map_parts(copy_with_padding)

    def __getstate__(self) -> dict[str, Any]:
        # A shuffle belongs to one device and release, so it never reaches the disk.
        # A tiny matrix may have the same shape whichever axis is packed.
        is_ambiguous = self.packed_axis == -2 and self.data.shape == ELEMENTS[self.element].packed_shape(self.shape)
        saved = self.plain() if self.shuffle or (is_ambiguous and ELEMENTS[self.element].shares_bytes) else self
        # pickle cannot load torch's 8-bit floats, so they travel as bytes.
        parts = {name: part.view(torch.uint8) if part.itemsize == 1 else part for name, part in saved.parts().items()}
        dtypes = {name: part.dtype for name, part in saved.parts().items()}
        return {**parts, "dtypes": dtypes, "element": self.element, "block": self.block, "shape": tuple(self.shape)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = {name: state[name].view(dtype) for name, dtype in state["dtypes"].items()}
        QuantTensor.__init__(self, **parts, element=state["element"], block=state["block"], shape=state["shape"])

    def _likely_k_axis(self) -> int:
        """Scales are shared along K more than along N; failing that, weights are stored along K."""
        rows, columns = (
            extent if size == -1 else size for extent, size in zip(self.shape[-2:], self.block, strict=True)
        )
        if rows != columns and self.block != (-1, -1):
            return -2 if rows > columns else -1
        if ELEMENTS[self.element].shares_bytes:
            return self.packed_axis
        return -2 if self.data.stride(-2) < self.data.stride(-1) else -1

    def _shuffled_along_rows(self) -> QuantTensor:
        return self.stored_for(Operators.choose_shuffle(ELEMENTS[self.element], self.block, self.device))

    def stored_for(self, shuffle: Shuffle | None) -> QuantTensor:
        """This [..., N, K] tensor as `preshuffle` leaves it on a device that chooses `shuffle`."""
        stored = self.shuffled(shuffle) if shuffle else self.plain().with_aligned_rows()
        # Kernels read the scales of neighbouring outputs together.
        return stored.with_fields(**{name: grid.mT.contiguous().mT for name, grid in self.grids().items()})

    def with_aligned_rows(self) -> QuantTensor:
        """This tensor, which is not shuffled, with each row of `data` contiguous and starting on 16 bytes."""
        return self.with_fields(data=aligned_rows(self.data))

    def shuffled(self, shuffle: Shuffle) -> QuantTensor:
        """This [..., N, K] tensor with its codes in the order of `shuffle`."""
        return self.with_fields(data=shuffle.pack(self.codes()), shuffle=shuffle, packed_axis=-1)

    def parts(self) -> dict[str, torch.Tensor]:
        """Its tensors by name. This and the rest are for the package's own use, and check nothing."""
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    def grids(self) -> dict[str, torch.Tensor]:
        return {name: getattr(self, name) for name in GRIDS if getattr(self, name) is not None}

    def with_outer_scales_along(self, axis: int) -> QuantTensor:
        """With a matrix's one outer scale repeated for each row (-2) or column (-1)."""
        if self.outer_scales is None or self.outer_axis is not None:
            return self
        return self.with_fields(outer_scales=self.outer_scales.expand(outer_shape(self.shape, axis)).contiguous())

    def map_parts(self, change: Callable[[torch.Tensor], torch.Tensor]) -> QuantTensor:
        return self.with_fields(**{name: change(part) for name, part in self.parts().items()})

    def with_fields(self, **changes: object) -> QuantTensor:
        return QuantTensor.from_fields(
            **{name: changes[name] if name in changes else getattr(self, name) for name in _FIELDS}
        )


_FIELDS = tuple(QuantTensor.__annotations__)


@dataclass(slots=True)
class _Kept:
    """What has been worked out from a QuantTensor's parts. It holds while they are in this state."""

    state: tuple[object, ...]
    description: Quantized | None = None
    transposed: QuantTensor | None = None


def _logical_shape(data: torch.Tensor, element: Element, shape: Sequence[int] | None) -> tuple[torch.Size, int]:
    """The checked shape, and the axis that is packed."""
    stored = tuple(data.shape)
    if data.ndim not in (2, 3):
        raise ValueError(f"data has shape {stored}; expected a matrix or a stack of matrices")
    if shape is None:
        if element.shares_bytes:
            raise ValueError(f"shape is None; expected the logical shape, which {element.name} codes need")
        return data.shape, -1
    if not isinstance(shape, Sequence) or len(shape) != data.ndim or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"shape is {shape!r}; expected {data.ndim} sizes, as data has shape {stored}")
    *stack, rows, columns = shape
    down, across = (*stack, element.bytes_for(rows), columns), element.packed_shape(shape)
    if stored != across and stored != down:
        expected = across if down == across else f"{down} or {across}"
        raise ValueError(f"data has shape {stored}; expected {expected} for {element.name} of shape {tuple(shape)}")
    return torch.Size(shape), -1 if stored == across else -2


torch.serialization.add_safe_globals([QuantTensor])
