"""Codes of 2, 3, 5 and 6 bits: as a plain stream of bits, and squeezed into words that decode quickly."""

import torch

_GROUP = 8
"""So many codes fill whole bytes."""


def to_stream(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Along the last axis, with the first code in the lowest bits of the first byte."""
    count = codes.shape[-1]
    groups = torch.nn.functional.pad(codes, (0, -count % _GROUP)).unflatten(-1, (-(-count // _GROUP), _GROUP))
    return _regrouped(groups, bits, 8).flatten(-2)[..., : -(-count * bits // 8)].contiguous()


def from_stream(data: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The inverse of `to_stream`."""
    length = data.shape[-1]
    groups = torch.nn.functional.pad(data, (0, -length % bits)).unflatten(-1, (-(-length // bits), bits))
    return _regrouped(groups, 8, bits).flatten(-2)[..., :count]


def squeezed(fields: torch.Tensor, bits: int) -> torch.Tensor:
    """From [..., W, F], which is W words of F fields of W bits with a code in each, to [..., bits, F].

    The first words keep their codes. Those of the others fill the bits that are left above them, as a stream.
    include/ck_bquant/numeric/packing.hpp undoes it.
    """
    width = fields.shape[-2]
    if bits == width:
        return fields
    spare = _regrouped(fields[..., bits:, :].mT, bits, width - bits).mT
    return spare << bits | fields[..., :bits, :]


def unsqueezed(words: torch.Tensor, width: int) -> torch.Tensor:
    """The inverse of `squeezed`."""
    bits = words.shape[-2]
    if bits == width:
        return words
    return torch.cat((words & (1 << bits) - 1, _regrouped((words >> bits).mT, width - bits, bits).mT), -2)


def _regrouped(values: torch.Tensor, old_bits: int, new_bits: int) -> torch.Tensor:
    """The last axis as one stream of bits, cut anew."""
    result = values.new_zeros((*values.shape[:-1], values.shape[-1] * old_bits // new_bits))
    for new, place in enumerate(result.unbind(-1)):
        start = new * new_bits
        for old in range(start // old_bits, (start + new_bits - 1) // old_bits + 1):
            shift = old * old_bits - start
            place |= values[..., old] << shift if shift >= 0 else values[..., old] >> -shift
    return result.bitwise_and_((1 << new_bits) - 1)
