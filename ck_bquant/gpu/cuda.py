"""The GPUs that torch calls "cuda", NVIDIA's or under ROCm AMD's, through the native launcher."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import Any

import torch

from ck_bquant import _native
from ck_bquant.gpu.cache import code_object
from ck_bquant.gpu.launch import Instance, Launch
from ck_bquant.gpu.target import AMD_ARCHS, Target
from ck_bquant.packing import ceil_div


class CudaMachine:
    def target(self, device: torch.device) -> Target:
        return _target(device.index)

    def bind(self, launch: Launch, device: torch.device) -> Callable[..., None]:
        index = device.index
        threads, most = launch.blocks * launch.threads, _target(index).most_threads
        if threads > most:
            raise ValueError(f"the input takes {threads} threads; expected at most {most}, the limit of one launch")
        start = (
            _launcher()
            .Launch(
                _kernel(launch.instance, index),
                blocks=launch.blocks,
                threads=launch.threads,
                cluster=launch.cluster,
                shared_bytes=_claimed_shared_bytes(launch, _target(index)),
                dependent=_target(index).has_dependent_launch,
                arguments=launch.arguments,
                pointer_offsets=launch.pointer_offsets,
                maps=[astuple(tensor_map) for tensor_map in launch.maps],
            )
            .start
        )
        # The public torch.cuda.current_stream() costs as much as the launch.
        current_stream = torch._C._cuda_getCurrentRawStream
        return lambda *pointers: start(current_stream(index), pointers)


def _claimed_shared_bytes(launch: Launch, target: Target) -> int:
    """A dependent launch piles its blocks onto the multiprocessors that come free first, as far as they fit."""
    if not (launch.spreads and target.has_dependent_launch):
        return launch.shared_bytes
    share = ceil_div(launch.blocks, target.multiprocessors)
    return max(launch.shared_bytes, target.shared_bytes_per_block(share + 1) + 1)


@functools.cache
def _target(index: int) -> Target:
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
        code_object(instance, target.arch), instance.name, index, target.shared_bytes_per_block(1)
    )


def _launcher() -> Any:
    if not torch.version.hip:
        return _native.gpu
    try:
        return importlib.import_module("ck_bquant._hip")
    except ModuleNotFoundError as error:
        raise RuntimeError(
            "ck_bquant was built without its HIP launcher; install it again with pip's --no-build-isolation, "
            "where ROCm's headers are under $ROCM_PATH or /opt/rocm"
        ) from error
