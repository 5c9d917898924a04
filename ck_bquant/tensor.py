"""QuantTensor: codes, a grid of scales and a block shape."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch

from ck_bquant.backends import backend_for
from ck_bquant.checks import check_dtype, check_tensor, checked_block
from ck_bquant.dispatch import kernels_for, prepared
from ck_bquant.formats import ACTIVATION_DTYPES, ELEMENTS, SCALE_DTYPES, Element, element_named
from ck_bquant.packing import (
    Shuffle,
    aligned_rows,
    ceil_div,
    copy_with_padding,
    grid_shape,
    pack_codes,
    spread_grid,
    unpack_codes,
)
from ck_bquant.problem import Quantized, Strided
from ck_bquant.tracing import is_tracing


class QuantTensor:
    """A block-quantized matrix, or a stack of them, over the caller's memory.

    The fields are read-only; the tensors in them may be written in place.

    Args:
        data: The codes, as uint8 or the element's own dtype, with any strides. Four-bit codes lie two
            to a byte along whichever of the last two axes `shape` shows halved.
        scales: One for each block, with any strides.
        element: The format of the codes, such as "int4" or "e4m3".
        block: The rows and columns that share a scale; -1 is a whole axis.
        shape: The logical shape; needed for four-bit elements only.
        zeros: uint8 codes in the shape of `scales`: value = (code - zero) x scale.
    """

    data: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor | None
    element: str
    block: tuple[int, int]
    shape: torch.Size
    shuffle: Shuffle | None
    """The order of `data` after `preshuffle()`; None while `data` is a plain strided tensor."""
    packed_axis: int
    """-1 or -2: the axis along which four-bit codes pair up, or that `shuffle` takes for K."""

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        *,
        element: str,
        block: Sequence[int],
        shape: Sequence[int] | None = None,
        zeros: torch.Tensor | None = None,
    ) -> None:
        kind = element_named(element)
        block = checked_block(block)
        check_tensor("data", data, (torch.uint8, kind.dtype) if kind.dtype else (torch.uint8,))
        shape, packed_axis = _logical_shape(data, kind, shape)
        grid = grid_shape(shape, block)
        check_tensor("scales", scales, SCALE_DTYPES, shape=grid, device=data.device)
        if zeros is not None:
            if kind.default_zero is None:
                raise ValueError(f"zeros were given for {element}; expected None, as only int4 and pk_int4 take them")
            check_tensor("zeros", zeros, (torch.uint8,), shape=grid, device=data.device)
        for name, value in zip(_FIELDS, (data, scales, zeros, element, block, shape, None, packed_axis), strict=True):
            object.__setattr__(self, name, value)

    @staticmethod
    def described_by(
        description: Quantized, data: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor | None = None
    ) -> QuantTensor:
        """For operators that made the parts themselves: nothing is checked."""
        tensor = object.__new__(QuantTensor)
        fields = tensor.__dict__
        fields.update(description.tensor_fields)
        fields["data"], fields["scales"], fields["zeros"] = data, scales, zeros
        fields["description"] = description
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
    def nbytes(self) -> int:
        """The size of the codes, scales and zeros, padding included."""
        return sum(part.nbytes for part in self._parts().values())

    @property
    def mT(self) -> QuantTensor:  # noqa: N802
        """A view with the last two axes swapped."""
        return self._transposed() if is_tracing() else self._kept_transposed

    @cached_property
    def _kept_transposed(self) -> QuantTensor:
        return self._transposed()

    def _transposed(self) -> QuantTensor:
        parts = {name: part.mT for name, part in self._parts().items() if name != "data" or not self.shuffle}
        return self._replace(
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

    def __getitem__(self, index: int) -> QuantTensor:
        """A view of one matrix of a stack."""
        if self.ndim != 3 or type(index) is not int:
            raise TypeError(f"shape {tuple(self.shape)} was indexed by {index!r}; expected a stack and an integer")
        return self._map(lambda part: part[index])._replace(shape=self.shape[1:])

    def codes(self) -> torch.Tensor:
        """The codes as uint8, one to a byte, in the logical shape."""
        if self.packed_axis == -2:
            return self.mT.codes().mT
        if self.shuffle:
            return self.shuffle.unpack(self.data, *self.shape[-2:])
        return unpack_codes(self.data.view(torch.uint8), ELEMENTS[self.element], self.shape[-1])

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values as a dense tensor."""
        if is_tracing():
            from ck_bquant.tracing import quantizers  # which imports this module

            return quantizers.dequantize(self, dtype)
        return prepared(_prepare_dequantize, (), (self.description, dtype))(self)

    def _dequantize_in_torch(self, dtype: torch.dtype) -> torch.Tensor:
        exact = torch.promote_types(dtype, torch.float32)
        if self.zeros is None:
            values = ELEMENTS[self.element].decode(self.codes(), exact)
        else:
            values = self.codes().to(exact).sub_(spread_grid(self.zeros, self.shape, self.block))
        return values.mul_(spread_grid(self.scales.detach().to(exact), self.shape, self.block)).to(dtype)

    def to(self, device: torch.device | str | int) -> QuantTensor:
        """This tensor on `device`. A shuffled one is shuffled anew for a device of another type."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device is {device!r}; expected a device (use dequantize() for another dtype)")
        if self.shuffle and torch.device(device).type != self.device.type:
            return self.plain().to(device).preshuffle()
        return self._map(lambda part: part.to(device))

    def preshuffle(self) -> QuantTensor:
        """An equal tensor, stored the way its device reads fastest."""
        if self.shuffle or self.device.type == "meta":
            return self
        return self.mT._shuffled_along_rows().mT if self._likely_k_axis() == -2 else self._shuffled_along_rows()

    def plain(self) -> QuantTensor:
        """An equal tensor whose `data`, `scales` and `zeros` are plain and row-major."""
        if self.shuffle or self.packed_axis == -2:
            data = pack_codes(self.codes(), ELEMENTS[self.element])
        else:
            data = self.data
        return self._replace(data=data, shuffle=None, packed_axis=-1)._map(torch.Tensor.contiguous)

    @cached_property
    def description(self) -> Quantized:
        """All that a plan depends on, whichever operand this is."""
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
        ).interned()

    def __repr__(self) -> str:
        return (
            f"QuantTensor({self.element}, shape={tuple(self.shape)}, block={self.block}, scales={self.scales.dtype}, "
            f"zeros={self.zeros is not None}, shuffled={self.shuffle is not None}, device={self.device})"
        )

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"QuantTensor.{name} is read-only; write into its tensors or make a new QuantTensor")

    def __deepcopy__(self, memo: dict[int, object]) -> QuantTensor:
        return self._map(copy_with_padding)

    def __getstate__(self) -> dict[str, Any]:
        # A shuffle belongs to one device and release, so it never reaches the disk.
        saved = self.plain() if self.shuffle else self
        # pickle cannot load torch's 8-bit floats, so they travel as bytes.
        parts = {name: part.view(torch.uint8) if part.itemsize == 1 else part for name, part in saved._parts().items()}
        dtypes = {name: part.dtype for name, part in saved._parts().items()}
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
        if ELEMENTS[self.element].bits == 4:
            return self.packed_axis
        return -2 if self.data.stride(-2) < self.data.stride(-1) else -1

    def _shuffled_along_rows(self) -> QuantTensor:
        backend = backend_for(self.device)
        return self.stored_for(backend.choose_shuffle(ELEMENTS[self.element], self.block, self.device))

    def stored_for(self, shuffle: Shuffle | None) -> QuantTensor:
        """This [..., N, K] tensor as `preshuffle` leaves it on a device that chooses `shuffle`."""
        stored = self.shuffled(shuffle) if shuffle else self.plain().with_aligned_rows()
        # Kernels read the scales of neighbouring outputs together.
        grids = {name: part.mT.contiguous().mT for name, part in self._parts().items() if name != "data"}
        return stored._replace(**grids)

    def with_aligned_rows(self) -> QuantTensor:
        """This tensor, which is not shuffled, with each row of `data` contiguous and starting on 16 bytes."""
        return self._replace(data=aligned_rows(self.data))

    def shuffled(self, shuffle: Shuffle) -> QuantTensor:
        """This [..., N, K] tensor with its codes in the order of `shuffle`."""
        return self._replace(data=shuffle.pack(self.codes()), shuffle=shuffle, packed_axis=-1)

    def _parts(self) -> dict[str, torch.Tensor]:
        parts = {"data": self.data, "scales": self.scales}
        return parts if self.zeros is None else {**parts, "zeros": self.zeros}

    def _map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> QuantTensor:
        return self._replace(**{name: change(part) for name, part in self._parts().items()})

    def _replace(self, **changes: object) -> QuantTensor:
        return QuantTensor.from_fields(
            **{name: changes[name] if name in changes else getattr(self, name) for name in _FIELDS}
        )


_FIELDS = tuple(QuantTensor.__annotations__)


def _prepare_dequantize(description: Quantized, dtype: torch.dtype) -> Callable[[QuantTensor], torch.Tensor]:
    check_dtype("dtype", dtype, (*ACTIVATION_DTYPES, torch.float64))
    kernels = kernels_for(description.device, description.shape)
    return (kernels and kernels.dequantize(description, dtype)) or partial(
        QuantTensor._dequantize_in_torch, dtype=dtype
    )


def _logical_shape(data: torch.Tensor, element: Element, shape: Sequence[int] | None) -> tuple[torch.Size, int]:
    """The checked shape, and the axis that is packed."""
    stored = tuple(data.shape)
    if data.ndim not in (2, 3):
        raise ValueError(f"data has shape {stored}; expected a matrix or a stack of matrices")
    if shape is None:
        if element.bits == 4:
            raise ValueError(f"shape is None; expected the logical shape, which {element.name} codes need")
        return data.shape, -1
    if not isinstance(shape, Sequence) or len(shape) != data.ndim or any(type(n) is not int or n < 0 for n in shape):
        raise ValueError(f"shape is {shape!r}; expected {data.ndim} sizes, as data has shape {stored}")
    *stack, rows, columns = shape
    per_byte = 8 // element.bits
    down, across = (*stack, ceil_div(rows, per_byte), columns), (*stack, rows, ceil_div(columns, per_byte))
    if stored != across and stored != down:
        expected = across if down == across else f"{down} or {across}"
        raise ValueError(f"data has shape {stored}; expected {expected} for {element.name} of shape {tuple(shape)}")
    return torch.Size(shape), -1 if stored == across else -2


torch.serialization.add_safe_globals([QuantTensor])
