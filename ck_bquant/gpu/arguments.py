"""The kernels' argument structs, field for field as include/ck_bquant declares them."""

import ctypes
from typing import Self

from ck_bquant.packing import ceil_div

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
TENSOR_MAPS = ("a", "a_short", "b", "b_short", "out")
"""Those that precede GemmArgs in the Hopper pipeline's arguments."""
OPERANDS = ("a", "a_scales", "b", "scales", "zeros", "bias", "offsets", "out", "out_scales")
"""The order in which a launch takes its pointers."""


class TensorView(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("row_stride", ctypes.c_int64), ("column_stride", ctypes.c_int64))


class GroupStrides(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("b", "scales", "zeros", "bias"))


class Divisor(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint32) for name in ("value", "multiplier", "shift"))

    @classmethod
    def of(cls, value: int) -> Self:
        shift = 31 + (value - 1).bit_length()
        return cls(value, ceil_div(1 << shift, value), shift)


class Divisors(ctypes.Structure):
    _fields_ = tuple((name, Divisor) for name in ("band_tiles", "band_height", "last_band_height", "m_tiles", "parts"))


class GemmArgs(ctypes.Structure):
    _fields_ = (
        *((name, TensorView) for name in OPERANDS),
        ("group_strides", GroupStrides),
        *((name, ctypes.c_int32) for name in ("m", "k", "n", "groups", "prefetch_k")),
        ("divisors", Divisors),
    )
