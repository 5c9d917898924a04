"""The GPUs that torch calls "cuda", NVIDIA's or under ROCm AMD's, through the native launcher."""

import functools
import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.base.native import extension
from ck_bquant.gpu.jit.cache import code_object
from ck_bquant.gpu.jit.launch import Instance, Launch
from ck_bquant.gpu.jit.machine import Machine
from ck_bquant.gpu.target import AMD_ARCHS, Target
from ck_bquant.plan.runner import Places


@dataclass(frozen=True)
class CudaMachine(Machine):
    index: int

    @staticmethod
    def of(device: torch.device) -> "CudaMachine":
        """Raises ValueError for a GPU that cannot run our kernels."""
        index = torch.cuda.current_device() if device.index is None else device.index
        return CudaMachine(_target(index), index)

    def load(self, instance: Instance) -> object:
        return _kernel(instance, self.index)

    def bind(self, launches: Sequence[Launch], places: Places) -> Callable[..., None]:
        native = [self._native_launch(launch, places) for launch in launches]
        start, index = _launcher().Sequence(native).start, self.index
        # The public torch.cuda.current_stream() costs as much as the launch.
        current_stream = torch._C._cuda_getCurrentRawStream
        return lambda *pointers: start(current_stream(index), pointers)

    def _native_launch(self, launch: Launch, places: Places) -> Any:
        threads, most = launch.blocks * launch.instance.threads, self.target.most_threads
        if threads > most:
            raise ValueError(f"the input takes {threads} threads; expected at most {most}, the limit of one launch")
        return _launcher().Launch(
            self.load(launch.instance),
            blocks=launch.blocks,
            threads=launch.instance.threads,
            cluster=launch.cluster,
            shared_bytes=_claimed_shared_bytes(launch, self.target),
            has_pdl=self.target.has_pdl,
            arguments=launch.arguments,
            pointers=[(offset, *places[address]) for offset, address in launch.pointers],
            maps=[astuple(tensor_map) for tensor_map in launch.maps],
        )


def _claimed_shared_bytes(launch: Launch, target: Target) -> int:
    """PDL piles blocks onto the multiprocessors that come free first, as far as they fit."""
    if not (launch.spreads and target.has_pdl):
        return launch.instance.shared_bytes
    share = ceil_div(launch.blocks, target.multiprocessors)
    return max(launch.instance.shared_bytes, target.shared_bytes_per_block(share + 1) + 1)


@functools.cache
def _target(index: int) -> Target:
    card = _card(index)
    return card.acting_as(os.environ.get("CK_BQUANT_AS") or card.arch, "CK_BQUANT_AS")


def _card(index: int) -> Target:
    gpu = torch.cuda.get_device_properties(index)
    if torch.version.hip:
        # Features follow the name, as in gfx942:sramecc+:xnack-. Code that names none runs with any.
        arch = gpu.gcnArchName.partition(":")[0]
        if arch not in AMD_ARCHS:
            raise ValueError(f"cuda:{index} is {gpu.name}, a {arch}; expected {' or '.join(AMD_ARCHS)}")
        return replace(Target.named(arch), multiprocessors=gpu.multi_processor_count)
    if gpu.major < 8:
        raise ValueError(f"cuda:{index} is {gpu.name}; expected an NVIDIA GPU of compute capability 8.0 or later")
    arch = "sm_90a" if (gpu.major, gpu.minor) == (9, 0) else f"sm_{gpu.major}{gpu.minor}"
    return Target(arch, gpu.multi_processor_count, gpu.shared_memory_per_multiprocessor)


@functools.cache
def _kernel(instance: Instance, index: int) -> Any:
    target = _target(index)
    return _launcher().Kernel(
        code_object(instance, target.build), instance.name, index, target.shared_bytes_per_block(1)
    )


def _launcher() -> Any:
    if not torch.version.hip:
        return extension.gpu
    try:
        return importlib.import_module("ck_bquant._hip")
    except ModuleNotFoundError as error:
        raise RuntimeError(
            "ck_bquant was built without its HIP launcher; install it again with pip's --no-build-isolation, "
            "where ROCm's headers are under $ROCM_PATH or /opt/rocm, or come from pip"
        ) from error
