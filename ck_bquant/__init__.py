"""Block-quantized GEMM for PyTorch."""

from ck_bquant.ops import explain, gemm, linear
from ck_bquant.quantization import quantize
from ck_bquant.scheme import SCHEMES, Scheme
from ck_bquant.tensor import QuantTensor

__all__ = ["SCHEMES", "QuantTensor", "Scheme", "explain", "gemm", "linear", "quantize"]
