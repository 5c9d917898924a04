"""Describes results before they exist, so that a call only allocates them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from ck_bquant.packing import grid_shape, packed_shape
from ck_bquant.problem import Quantized, Strided
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor

SCRATCH_ALIGNMENT = 512
"""Of each part of a shared allocation, as that of a tensor of its own."""


@dataclass(frozen=True)
class ScratchWriter:
    """Rounds A into one allocation that only the next kernel reads, as each tensor costs the host microseconds."""

    start: Callable[..., None]
    """Takes the pointers of A, the values, and the scales if there are any."""
    length: int
    """In elements of A."""
    scales_offset: int = 0
    """In bytes; 0 if there are no scales."""


class QuantizedOutput:
    """A plain row-major QuantTensor, with new scales unless `given_scales` describes others."""

    def __init__(
        self, shape: Sequence[int], scheme: Scheme, device: torch.device, given_scales: Strided | None = None
    ) -> None:
        made = Quantized.made_by(scheme, shape, torch.float32, device)
        self._description = replace(made, scales=given_scales).interned() if given_scales else made
        self._data_shape = packed_shape(shape, made.element)
        self._grid_shape = grid_shape(shape, scheme.block)
        self.data, self.scales = made.data, self._description.scales
        self.data_bytes = math.prod(self._data_shape) * self.data.dtype.itemsize
        self.scales_bytes = math.prod(self._grid_shape) * self.scales.dtype.itemsize

    def allocate(self, beside: torch.Tensor, scales: torch.Tensor | None = None) -> QuantTensor:
        if scales is None:
            scales = beside.new_empty(*self._grid_shape, dtype=self.scales.dtype)
        data = beside.new_empty(*self._data_shape, dtype=self.data.dtype)
        return QuantTensor.described_by(self._description, data, scales)
