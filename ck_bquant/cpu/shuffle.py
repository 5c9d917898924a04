"""The order in which the CPU kernels stream a weight."""

from dataclasses import dataclass

import torch

from ck_bquant.cpu.native import PANEL_N
from ck_bquant.formats import ELEMENTS, Element
from ck_bquant.packing import pack_codes, unpack_codes

_WORD_BYTES = 4


@dataclass(frozen=True)
class PanelShuffle:
    """[panel of N][word along K][column of the panel][byte]: a vector load takes one word of each of its columns."""

    bits: int

    @property
    def _storage(self) -> Element:
        return ELEMENTS["int4" if self.bits == 4 else "int8"]

    def pack(self, codes: torch.Tensor) -> torch.Tensor:
        rows = pack_codes(codes, self._storage)
        rows = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % _WORD_BYTES, 0, -rows.shape[-2] % PANEL_N))
        *stack, n, row_bytes = rows.shape
        words = rows.reshape(*stack, n // PANEL_N, PANEL_N, row_bytes // _WORD_BYTES, _WORD_BYTES)
        return words.transpose(-2, -3).contiguous()

    def unpack(self, data: torch.Tensor, n: int, k: int) -> torch.Tensor:
        rows = data.transpose(-2, -3).flatten(-2).flatten(-3, -2)
        return unpack_codes(rows[..., :n, :], self._storage, k)[..., :k]
