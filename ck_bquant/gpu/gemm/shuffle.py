"""The preshuffled order of codes that share bytes, which include/ck_bquant/tile/shuffle.hpp describes and reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ck_bquant.base.arithmetic import ceil_div, round_up
from ck_bquant.formats import ELEMENTS, Element

SLAB_ROWS = 16
UNIT_K = 64

# A slab's rows are (quad, row), and a unit's K is (step, half, lane in quad, place in pair).
_ROW_AXES = (8, 2)
_K_AXES = (4, 2, 4, 2)
_LANE_CODES = 32
# From (slab, quad, row, unit, step, half, lane, place) to (slab, unit, quad, lane, step, place, half, row).
_TO_NIBBLES = (0, 3, 1, 6, 4, 7, 5, 2)
# A step of bytes takes two words: (slab, unit, quad, lane, step, half, place, row).
_TO_BYTES = (0, 3, 1, 6, 4, 5, 7, 2)


@dataclass(frozen=True)
class FragmentShuffle:
    """Stores [..., N, K] codes as [..., slabs, bytes], each lane's codes for a matrix instruction side by side."""

    storage: Element = ELEMENTS["int4"]

    def packed_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        *stack, n, k = shape
        return (*stack, ceil_div(n, SLAB_ROWS), self.storage.bytes_for(round_up(k, UNIT_K) * SLAB_ROWS))

    def pack(self, codes: torch.Tensor) -> torch.Tensor:
        shape, (n, k) = codes.shape, codes.shape[-2:]
        padded_n, padded_k = round_up(n, SLAB_ROWS), round_up(k, UNIT_K)
        if (padded_n, padded_k) != (n, k):
            codes = torch.nn.functional.pad(codes, (0, padded_k - k, 0, padded_n - n))
        slabs = codes.shape[:-1].numel() // SLAB_ROWS
        ordered = codes.reshape(slabs, *_ROW_AXES, padded_k // UNIT_K, *_K_AXES).permute(self._order)
        return self.storage.pack_words(ordered.reshape(-1, _LANE_CODES)).view(self.packed_shape(shape))

    def unpack(self, data: torch.Tensor, n: int, k: int) -> torch.Tensor:
        padded_n, padded_k, order = round_up(n, SLAB_ROWS), round_up(k, UNIT_K), self._order
        axes = (data.shape[:-1].numel(), *_ROW_AXES, padded_k // UNIT_K, *_K_AXES)
        stored = self.storage.unpack_words(data).reshape([axes[axis] for axis in order])
        back = [order.index(axis) for axis in range(len(order))]
        return stored.permute(back).reshape(*data.shape[:-2], padded_n, padded_k)[..., :n, :k]

    @property
    def _order(self) -> tuple[int, ...]:
        return _TO_NIBBLES if self.storage.field.shares_bytes else _TO_BYTES
