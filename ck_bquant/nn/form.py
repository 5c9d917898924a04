"""Form: all of a layer's weight but its tensors, which are the layer's buffers and may be replaced at any time."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from typing import Any

import torch

from ck_bquant.base.checks import check_tensor
from ck_bquant.base.modes import is_tracing
from ck_bquant.formats import E8M0, ELEMENTS, SCALE_DTYPES
from ck_bquant.formats.descriptions import Strided
from ck_bquant.formats.packing import Shuffle
from ck_bquant.ops.backends import backend_for
from ck_bquant.tensor import QuantTensor


@dataclass(frozen=True)
class Form:
    """Codes come in two orders: a state dict's, and the one that their device reads fastest.

    Their shape tells which, as that is all that survives a clone, a broadcast or an assignment to `.data`.
    """

    element: str
    shape: tuple[int, ...]
    block: tuple[int, int]
    format: bytes
    """The state dict's entry of that name."""
    stored_shape: tuple[int, ...]
    """Of the codes in a state dict."""
    held_shape: tuple[int, ...]
    """Of the codes in the order that `shuffle` and `packed_axis` describe."""
    shuffle: Shuffle | None
    packed_axis: int
    device_type: str
    """The one that this order was chosen for."""

    @staticmethod
    def of(weight: QuantTensor) -> Form:
        element, shape, block = weight.element, tuple(weight.shape), weight.block
        text = json.dumps({"element": element, "shape": list(shape), "block": list(block)}).encode()
        shapes = ELEMENTS[element].packed_shape(shape), tuple(weight.data.shape)
        return Form(element, shape, block, text, *shapes, weight.shuffle, weight.packed_axis, weight.device.type)

    @property
    def is_ambiguous(self) -> bool:
        """Whether the two orders differ, and have one shape."""
        is_reordered = self.shuffle is not None or (self.packed_axis == -2 and ELEMENTS[self.element].shares_bytes)
        return is_reordered and self.held_shape == self.stored_shape

    def format_tensor(self, device: torch.device | str) -> torch.Tensor:
        """Text as a tensor, because safetensors stores nothing else for a layer."""
        return torch.tensor(list(self.format), dtype=torch.uint8, device=device)

    def check_format(self, stored: torch.Tensor) -> None:
        check_memory(stored)
        try:
            found = json.loads(bytes(stored.tolist()))
        except (AttributeError, TypeError, ValueError, NotImplementedError) as error:
            raise ValueError("the stored format is unreadable; expected JSON text in a uint8 tensor") from error
        if found != (expected := json.loads(self.format)):
            raise ValueError(f"the stored format is {found}; expected this layer's, {expected}")

    def fitted_to(self, codes: torch.Tensor) -> Form:
        """The form whose order these codes are in."""
        shape, device = tuple(codes.shape), codes.device
        if shape == self.held_shape:
            return self
        if shape == self.stored_shape:
            return replace(self, held_shape=self.stored_shape, shuffle=None, packed_axis=-1)
        # Another layer's buffers, given to one that is on the meta device or on a device of another type.
        if device.type not in ("meta", self.device_type):
            shuffle = backend_for(device).choose_shuffle(ELEMENTS[self.element], self.block)
            if shuffle and shape == shuffle.packed_shape(self.shape):
                return replace(self, held_shape=shape, shuffle=shuffle, packed_axis=-1, device_type=device.type)
        raise ValueError(f"codes has shape {shape}; expected {self.stored_shape}")

    def is_misplaced(self, codes: torch.Tensor) -> bool:
        """Whether these codes are shuffled for another type of device than the one that they have been moved to."""
        return self.shuffle is not None and codes.device.type not in ("meta", self.device_type)

    def weight_on(self, codes: torch.Tensor, scales: torch.Tensor, zeros: Any, outer_scales: Any) -> QuantTensor:
        """Nothing is checked, and a compiler can trace it. uint8 scales stay bytes, which our ops take for e8m0."""
        return QuantTensor.from_fields(
            data=codes,
            scales=scales,
            zeros=zeros,
            outer_scales=outer_scales,
            element=self.element,
            block=self.block,
            shape=torch.Size(self.shape),
            shuffle=self.shuffle,
            packed_axis=self.packed_axis,
        )

    def checked_weight_on(
        self, codes: torch.Tensor, scales: torch.Tensor, zeros: Any, outer_scales: Any
    ) -> QuantTensor:
        check_tensor("scales", scales, (*SCALE_DTYPES, torch.uint8))
        check_memory(codes, scales, zeros, outer_scales)
        if self.shuffle and not codes.is_contiguous():
            raise ValueError(f"preshuffled codes have strides {codes.stride()}; expected contiguous ones")
        weight = self.weight_on(codes, from_bytes(scales), zeros, outer_scales)
        weight.check_parts()
        return weight

    def to_stored(self, codes: torch.Tensor) -> torch.Tensor:
        """Codes in this order, as a state dict has them."""
        codes = codes.detach().view(torch.uint8)
        if self.shuffle is None and self.packed_axis == -1:
            return codes.contiguous()
        element, is_transposed = ELEMENTS[self.element], self.packed_axis == -2
        rows, columns = self.shape[-2:][:: -1 if is_transposed else 1]
        if self.shuffle:
            unpacked = self.shuffle.unpack(codes, rows, columns)
        else:
            unpacked = element.unpack(codes.mT if is_transposed else codes, columns)
        return element.pack(unpacked.mT if is_transposed else unpacked)

    def from_stored(self, stored: torch.Tensor) -> torch.Tensor:
        """The inverse of `to_stored`."""
        element, is_transposed = ELEMENTS[self.element], self.packed_axis == -2
        codes = element.unpack(stored.view(torch.uint8), self.shape[-1])
        rows = codes.mT if is_transposed else codes
        if self.shuffle:
            return self.shuffle.pack(rows)
        return element.pack(rows).mT if is_transposed else element.pack(rows)


def check_memory(*tensors: object) -> None:
    """torch's own kernels may crash on a tensor whose storage was freed."""
    if not is_tracing():
        for tensor in tensors:
            if type(tensor) in (torch.Tensor, torch.nn.Parameter):
                Strided.of(tensor)  # type: ignore[arg-type]


def is_distributed(tensor: torch.Tensor) -> bool:
    return type(tensor).__name__ == "DTensor"  # which takes a second to import


def as_bytes(scales: torch.Tensor) -> torch.Tensor:
    """e8m0 is kept as bytes, as in MX checkpoints, because few readers and collectives know the dtype."""
    return scales.view(torch.uint8) if scales.dtype == E8M0 else scales


def from_bytes(scales: torch.Tensor) -> torch.Tensor:
    return scales.view(E8M0) if scales.dtype == torch.uint8 else scales
