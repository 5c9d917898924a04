"""How the operators other than GEMM find their kernels, and remember them."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import torch

from ck_bquant.packing import ALIGNMENT

if TYPE_CHECKING:
    from ck_bquant.gpu.quant import QuantKernels

Run = TypeVar("Run")

_MAX_PREPARED = 1 << 15
_MAX_ROWS = 1 << 30  # kernels count rows and thread blocks in 32 bits
_prepared: dict[Hashable, Any] = {}


def prepared(prepare: Callable[..., Run], tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Run:
    """`prepare(*tensors, *options)`, which checks its arguments and keeps no tensor, memoized on all but the data."""
    try:
        layouts = [
            t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT, t.is_neg())
            for t in tensors
        ]
        key = (prepare, options, *layouts)
        run: Run | None = _prepared.get(key)
    except (AttributeError, TypeError, RuntimeError):
        return prepare(*tensors, *options)  # raises an error that names the argument
    if run is None:
        if len(_prepared) >= _MAX_PREPARED:
            _prepared.clear()
        run = _prepared[key] = prepare(*tensors, *options)
    return run


def forget_prepared() -> None:
    _prepared.clear()


def kernels_for(device: torch.device, shape: Sequence[int]) -> QuantKernels | None:
    """None where torch ops do the work."""
    if device.type not in _KERNELS:
        return None
    return _KERNELS[device.type](device) if 0 not in shape and math.prod(shape[:-1]) < _MAX_ROWS else None


def _cuda_kernels(device: torch.device) -> QuantKernels | None:
    from ck_bquant.gpu.cuda import CudaMachine
    from ck_bquant.gpu.quant import QuantKernels

    machine = CudaMachine()
    try:
        machine.target(device)
    except ValueError:
        return None  # a GPU that cannot run our kernels can still prepare weights for one that can
    return QuantKernels(machine, device)


_KERNELS: dict[str, Callable[[torch.device], QuantKernels | None]] = {"cuda": _cuda_kernels}
