"""Four-bit codes in int32 words, as the checkpoint formats pack them."""

import torch
from torch.nn import functional

from ck_bquant.formats import ELEMENTS
from ck_bquant.packing import pack_codes, unpack_codes

_INT4 = ELEMENTS["int4"]
_AWQ_NIBBLE_OF_CODE = (0, 4, 1, 5, 2, 6, 3, 7)


def bytes_of(words: torch.Tensor) -> torch.Tensor:
    """Each word as four bytes along the last axis, the lowest first."""
    return words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], -1)


def nibbles_of(words: torch.Tensor, length: int, *, awq_order: bool = False) -> torch.Tensor:
    """The first `length` codes along the last axis, one to a byte."""
    codes = unpack_codes(bytes_of(words), _INT4, words.shape[-1] * 8)
    if awq_order:
        codes = codes.unflatten(-1, (-1, 8))[..., _AWQ_NIBBLE_OF_CODE].flatten(-2)
    return codes[..., :length]


def words_of(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs codes of 4 or 8 bits along the last axis, in natural order."""
    padded = functional.pad(codes, (0, -codes.shape[-1] % (32 // bits)))
    data = pack_codes(padded, _INT4) if bits == 4 else padded
    return data.reshape(-1).view(torch.int32).view(*codes.shape[:-1], -1)
