"""Codes in int32 words, as the checkpoint formats pack them."""

import torch
from torch.nn import functional

from ck_bquant.formats import Element
from ck_bquant.formats.elements import integer_element

_AWQ_NIBBLE_OF_CODE = (0, 4, 1, 5, 2, 6, 3, 7)


def _bytes_of(words: torch.Tensor) -> torch.Tensor:
    """Each word as four bytes along the last axis, the lowest first."""
    return words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], -1)


def codes_of(words: torch.Tensor, bits: int, length: int) -> torch.Tensor:
    """The first `length` codes along the last axis, one to a byte. They are one stream of bits, across the words."""
    return integer_element(bits, has_zeros=True).unpack(_bytes_of(words), length)[..., :length]


def nibbles_of(words: torch.Tensor, length: int, *, awq_order: bool = False) -> torch.Tensor:
    codes = codes_of(words, 4, words.shape[-1] * 8)
    if awq_order:
        codes = codes.unflatten(-1, (-1, 8))[..., _AWQ_NIBBLE_OF_CODE].flatten(-2)
    return codes[..., :length]


def words_of(codes: torch.Tensor, element: Element) -> torch.Tensor:
    """Packs codes along the last axis, as `element` packs its bytes."""
    data = element.pack(codes)
    data = functional.pad(data, (0, -data.shape[-1] % 4))
    return data.reshape(-1).view(torch.int32).view(*codes.shape[:-1], -1)
