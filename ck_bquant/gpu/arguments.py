"""The kernels' argument structs, field for field as include/ck_bquant/gemm declares them."""

import ctypes

TENSOR_MAP_BYTES = 128
TENSOR_MAP_ALIGNMENT = 64
OPERANDS = ("a", "a_scales", "b", "scales", "zeros", "bias", "offsets", "out", "out_scales")
"""The order in which a launch takes its pointers."""


class TensorView(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("row_stride", ctypes.c_int64), ("column_stride", ctypes.c_int64))


class GroupStrides(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("b", "scales", "zeros", "bias"))


class GemmArgs(ctypes.Structure):
    _fields_ = (
        *((name, TensorView) for name in OPERANDS),
        ("group_strides", GroupStrides),
        *((name, ctypes.c_int32) for name in ("m", "k", "n", "groups", "raster", "prefetch_k")),
    )
