"""The GPU back end: plans a launch, compiles its kernel on first use, and runs it."""

from ck_bquant.gpu.backend import GpuBackend
from ck_bquant.gpu.cache import describe_installation
from ck_bquant.gpu.cuda import CudaMachine

_backend = GpuBackend(CudaMachine())
choose_shuffle = _backend.choose_shuffle
explain = _backend.explain
prepare = _backend.prepare
target_of = _backend.machine.target
warm = _backend.warm

__all__ = ["choose_shuffle", "describe_installation", "explain", "prepare", "target_of", "warm"]
