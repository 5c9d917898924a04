"""Describes results before they exist, so that a call only allocates them."""

from collections.abc import Sequence

import torch

from ck_bquant.formats import ELEMENTS
from ck_bquant.packing import ceil_div, grid_shape
from ck_bquant.problem import Quantized, Strided
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor


def row_major(shape: Sequence[int], dtype: torch.dtype) -> Strided:
    return Strided.of(torch.empty(shape, dtype=dtype, device="meta"))


class QuantizedOutput:
    """A plain row-major QuantTensor, with new scales unless `given_scales` describes others."""

    def __init__(
        self, shape: Sequence[int], scheme: Scheme, device: torch.device, given_scales: Strided | None = None
    ) -> None:
        element = ELEMENTS[scheme.element]
        self._data_shape = (*shape[:-1], ceil_div(shape[-1] * element.bits, 8))
        self._grid_shape = grid_shape(shape, scheme.block)
        self.data = row_major(self._data_shape, (element.bits == 8 and element.dtype) or torch.uint8)
        self.scales = given_scales or row_major(self._grid_shape, scheme.scale_dtype or torch.float32)
        self._description = Quantized(
            element=element,
            shape=tuple(shape),
            block=scheme.block,
            packed_axis=-1,
            shuffle=None,
            data=self.data,
            scales=self.scales,
            zeros=None,
            device=device,
        )

    def allocate(self, beside: torch.Tensor, scales: torch.Tensor | None = None) -> QuantTensor:
        if scales is None:
            scales = beside.new_empty(self._grid_shape, dtype=self.scales.dtype)
        data = beside.new_empty(self._data_shape, dtype=self.data.dtype)
        return QuantTensor.described_by(self._description, data, scales)
