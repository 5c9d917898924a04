"""Random operands, and the error and time of a GEMM on them."""

import copy
from functools import partial

import torch

from ck_bquant.ops import gemm
from ck_bquant.tensor import QuantTensor
from ck_bquant.timing import cold_copies, time_calls


def random_matrix(rows: int, columns: int, dtype: torch.dtype, device: torch.device, seed: int) -> torch.Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(rows, columns, generator=generator, device=device).to(dtype)


def relative_error(result: torch.Tensor, reference: torch.Tensor) -> float:
    return float((result.double() - reference).norm() / reference.norm().clamp_min(1e-300))


def check_error(error: float, dtype: torch.dtype) -> None:
    """Raises unless `error` is within what `gemm` promises for activations of `dtype`."""
    bound = 4e-3 if dtype == torch.bfloat16 else 1e-3
    if not error <= bound:
        raise ArithmeticError(f"the GEMM's error against float64 is {error:.1e}; expected at most {bound:.0e}")


def time_quantized(a: torch.Tensor, b: QuantTensor, config: str | None = None) -> float:
    """Microseconds for a @ b, with `b` cold."""
    copies = [copy.deepcopy(b) for _ in range(cold_copies(b.nbytes))]
    return time_calls([partial(gemm, a, each, config=config) for each in copies], a.device)


def time_dense(a: torch.Tensor, weight: torch.Tensor) -> float:
    """Microseconds for torch's a @ weight.T, with `weight` cold."""
    copies = [weight.clone() for _ in range(cold_copies(weight.nbytes))]
    return time_calls([partial(torch.nn.functional.linear, a, each) for each in copies], a.device)
