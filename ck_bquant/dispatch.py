"""How operators remember what they have prepared, and how those other than GEMM find their kernels."""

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

UNKEYABLE = (AttributeError, TypeError, RuntimeError)
"""What building or hashing a key raises for an argument of the wrong kind."""
memo: dict[Hashable, Any] = {}
"""Every operator's prepared calls. A GEMM builds its key and looks here itself, which spares it a function call."""


def layout_of(tensor: Any) -> Hashable:
    """All of a dense tensor that a plan may depend on."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT, tensor.is_neg()


def remember(key: Hashable, run: Run) -> Run:
    """A key of None keeps nothing."""
    if key is not None:
        if len(memo) >= _MAX_PREPARED:
            memo.clear()
        memo[key] = run
    return run


def prepared(prepare: Callable[..., Run], tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Run:
    """`prepare(*tensors, *options)`, which checks its arguments and keeps no tensor, memoized on all but the data."""
    key: Any = [prepare, options]
    try:
        for tensor in tensors:  # a comprehension would be a function call of its own
            key.append(None if tensor is None else layout_of(tensor))
        key = tuple(key)
        run: Run | None = memo.get(key)
    except UNKEYABLE:
        key = run = None  # bad input, which prepare() names
    return remember(key, prepare(*tensors, *options)) if run is None else run


def forget_plans() -> None:
    """Later calls plan anew, and so see what has been tuned since."""
    memo.clear()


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
