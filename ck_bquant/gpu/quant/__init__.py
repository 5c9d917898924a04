"""The GPU kernels behind quantize, dequantize, cast and the norms."""

from ck_bquant.gpu.quant.kernels import QuantKernels

__all__ = ["QuantKernels"]
