"""What a back end provides, and which one serves a device."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol, cast

import torch

if TYPE_CHECKING:
    from ck_bquant.formats import Element
    from ck_bquant.packing import Shuffle
    from ck_bquant.problem import Problem
    from ck_bquant.tensor import QuantTensor


@dataclass(frozen=True)
class Explanation:
    """The pipeline and config that a GEMM runs on, and why."""

    pipeline: str
    config: str
    """Accepted by `gemm(..., config=)`."""
    reason: str

    def __str__(self) -> str:
        return f"{self.pipeline} pipeline, config {self.config}: {self.reason}"


class Runner(Protocol):
    def __call__(self, a: Any, b: QuantTensor, bias: Any, offsets: Any, out: Any) -> Any:
        """Computes one Problem, which says which of these are tensors, QuantTensors or None.

        Dense `a` and `out` may have batch axes; their strides are the Problem's. Returns `out`, or under
        `out_quant`, where `out` is None, a new QuantTensor.
        """


class Backend(Protocol):
    """A module that runs GEMMs on one type of device. A `config` that cannot run raises ValueError."""

    def choose_shuffle(self, element: Element, block: tuple[int, int], device: torch.device) -> Shuffle | None:
        """The fastest order for an [N, K] weight with this block; None for plain row-major."""

    def explain(self, problem: Problem, config: str | None) -> Explanation:
        """Compiles and runs nothing."""

    def prepare(self, problem: Problem, config: str | None) -> Runner:
        """Does all that can be done without the data. M, N and K are at least 1."""

    def warm(self, problem: Problem, max_m: int) -> None:
        """Compiles all that this problem, whose A is dense, needs for M from 1 to `max_m`."""


_MODULES = {"cpu": "ck_bquant.cpu", "cuda": "ck_bquant.gpu"}


def import_gpu_side() -> None:
    """Where torch was built for GPUs, so that the first call need not. It does not touch the driver."""
    if torch.version.cuda or torch.version.hip:
        importlib.import_module("ck_bquant.gpu.quant")


def backend_for(device: torch.device) -> Backend:
    if device.type not in _MODULES:
        raise ValueError(f"the tensors are on {device}; expected {' or '.join(_MODULES)}")
    return cast(Backend, importlib.import_module(_MODULES[device.type]))
