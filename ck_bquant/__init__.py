"""Block-quantized GEMM for PyTorch."""

from ck_bquant.ops import explain, gemm, linear
from ck_bquant.tensor import QuantTensor

__all__ = ["QuantTensor", "explain", "gemm", "linear"]
