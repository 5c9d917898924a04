"""Fits the rates of the GPU cost models to the timings in sweeps."""

from __future__ import annotations

import functools
import json
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, astuple, dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import least_squares

from ck_bquant.base import files
from ck_bquant.gpu.backend import GpuBackend
from ck_bquant.gpu.gemm import planner, rates
from ck_bquant.gpu.gemm.operands import Sizes
from ck_bquant.gpu.jit.machine import Machine
from ck_bquant.gpu.target import Target
from ck_bquant.plan.problem import Problem
from ck_bquant.tuning.journal import Result
from ck_bquant.tuning.operands import problem_of
from ck_bquant.tuning.shapes import Shape

Floats = NDArray[np.float64]
Rates = Mapping[str, Any]
"""Each pipeline's own dataclass, by the pipeline's name."""

_SHARED_ERROR_FORGIVEN = 0.7
"""Only the order of one shape's configs matters, so most of the error that they share is forgiven."""
_NOISE = 0.04
_ROUNDS = 3
_MOST_EVALUATIONS = 150
_PULL_TO_START = 0.02
"""Keeps a rate where it was if the timings say nothing of it."""


@runtime_checkable
class Modelled(Protocol):
    """A pipeline whose estimate is `rates.estimate(work(sizes))`."""

    @property
    def rates(self) -> Any: ...

    def work(self, sizes: Sizes) -> Any: ...


@dataclass(frozen=True)
class Timing:
    shape: tuple[str, Shape]
    """With its device."""
    pipeline: str
    work: Any
    other_us: float
    """The estimate for the steps around the kernel."""
    us: float


class Timings:
    """The results that say something about a cost model, all from one architecture."""

    def __init__(self, results: Iterable[Result], on_unusable: Callable[[str], object]) -> None:
        self.present: dict[str, Any] = {}
        """The rates that the planner uses now."""
        self._all: list[Timing] = []
        problem_for = functools.cache(_problem_of)
        for result in results:
            target = Target.of_name(result.device)
            try:
                choice = planner.choose(problem_for(result.shape, target), target, result.config)
            except ValueError as error:
                on_unusable(f"{result.shape}: {error}")
                continue
            name, pipeline = choice.pipeline.name, choice.pipeline
            if isinstance(pipeline, Modelled):
                self.present[name], work = pipeline.rates, pipeline.work(Sizes.of(choice.chain.problem))
                other_us = choice.estimate_us - pipeline.rates.estimate(work)
                self._all.append(Timing((result.device, result.shape), name, work, other_us, result.us))
        if not self._all:
            expected = ", ".join(rates.stored())
            raise ValueError(f"the sweeps time no pipeline that has rates; expected configs of {expected}")
        numbers: dict[object, int] = {}
        self._shapes = np.array([numbers.setdefault(each.shape, len(numbers)) for each in self._all])
        self._us = np.array([each.us for each in self._all])
        self.count, self.shape_count = len(self._all), len(numbers)

    def fitted(self) -> Rates:
        """A config counts the more, the nearer it is or seems to be to its shape's best."""
        found, weights = dict(self.present), self._closeness(self._us)
        for _ in range(_ROUNDS):
            found = {name: self._fit(name, start, weights) for name, start in found.items()}
            weights = np.maximum(self._closeness(self._us), self._closeness(self._estimates(found)) ** 3)
        return {name: type(each)(*(float(f"{rate:.3g}") for rate in astuple(each))) for name, each in found.items()}

    def lags(self, by_pipeline: Rates) -> tuple[float, float]:
        """The time of the config that these rates choose over that of the fastest: the geometric mean and the worst."""
        estimates = self._estimates(by_pipeline)
        chosen = np.flatnonzero(estimates == self._least(estimates))
        _, firsts = np.unique(self._shapes[chosen], return_index=True)
        lags = (self._us / self._least(self._us))[chosen[firsts]]
        return statistics.geometric_mean(lags), max(lags)

    def _fit(self, pipeline: str, start: Any, all_weights: Floats) -> Any:
        rows, estimate = self._model(pipeline)
        weights, us, logs = all_weights[rows], self._us[rows], np.log(astuple(start))
        _, shapes = np.unique(self._shapes[rows], return_inverse=True)

        def residuals(trial: Floats) -> Floats:
            errors = np.log(estimate(type(start)(*np.exp(trial))) / us)
            shared = np.bincount(shapes, errors * weights) / np.bincount(shapes, weights)
            own = (errors - _SHARED_ERROR_FORGIVEN * shared[shapes]) * weights
            return np.concatenate([own, _PULL_TO_START * (trial - logs)])

        solution = least_squares(residuals, logs, loss="soft_l1", f_scale=_NOISE, max_nfev=_MOST_EVALUATIONS)
        return type(start)(*np.exp(solution.x))

    def _model(self, pipeline: str) -> tuple[list[int], Callable[[Any], Floats]]:
        """Its rows, and their estimates under given rates."""
        rows = [row for row, each in enumerate(self._all) if each.pipeline == pipeline]
        own = [self._all[row] for row in rows]
        work = type(own[0].work)(*np.array([astuple(each.work) for each in own], float).T)
        other_us = np.array([each.other_us for each in own])
        return rows, lambda given: given.estimate(work) + other_us

    def _estimates(self, by_pipeline: Rates) -> Floats:
        estimates = np.empty_like(self._us)
        for name, given in by_pipeline.items():
            rows, estimate = self._model(name)
            estimates[rows] = estimate(given)
        return estimates

    def _least(self, times: Floats) -> Floats:
        """For each row, the least of its shape."""
        least = np.full(self.shape_count, np.inf)
        np.minimum.at(least, self._shapes, times)
        return least.take(self._shapes)

    def _closeness(self, times: Floats) -> Floats:
        return (self._least(times) / times) ** 3


def arch_of(results: Sequence[Result]) -> str:
    archs = sorted({Target.of_name(device).build for device in {result.device for result in results}})
    if len(archs) != 1:
        raise ValueError(f"the sweeps have timings from {' and '.join(archs) or 'no GPU'}; expected one architecture")
    return archs[0]


def save_rates(found: Rates, arch: str, path: Path) -> None:
    """A pipeline that was not fitted keeps its rates."""
    sections = rates.stored(arch)
    if path.is_file() and path.stat().st_size:
        try:
            old = json.loads(path.read_bytes())
        except ValueError:
            old = None
        if not (isinstance(old, dict) and old.keys() & rates.stored().keys()):
            raise ValueError(f"{path} holds something else; expected a file of rates, or a new name")
        sections |= old
    sections |= {name: asdict(each) for name, each in found.items()}
    files.save(path, f"{json.dumps(sections, indent=2)}\n".encode())
    rates.forget()


def _problem_of(shape: Shape, target: Target) -> Problem:
    return problem_of(shape, GpuBackend(torch.device("cuda", 0), Machine(target)))
