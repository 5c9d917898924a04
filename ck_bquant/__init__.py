"""Block-quantized GEMM for PyTorch."""

from ck_bquant import nn
from ck_bquant.nn import quantize_model, warm
from ck_bquant.ops import explain, gemm, linear
from ck_bquant.quantization import quantize
from ck_bquant.scheme import SCHEMES, Scheme
from ck_bquant.tensor import QuantTensor

__version__ = "0.1.0"

__all__ = [
    "SCHEMES",
    "QuantTensor",
    "Scheme",
    "explain",
    "gemm",
    "linear",
    "nn",
    "quantize",
    "quantize_model",
    "warm",
]
