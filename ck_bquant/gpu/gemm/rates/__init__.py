"""The rates of the cost models: a JSON file for each architecture, with a section for each pipeline.

A model counts a kernel's work, and each limit (tensor cores, instruction issue, L2, memory, latency) turns a count
into microseconds. The longest time wins, softly. `ck-bquant fit` writes the files, and passes arrays
for the counts.
"""

import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, cast

from ck_bquant.gpu.target import parts_of

Rates = TypeVar("Rates")

FOLDER = Path(__file__).parent
_FALLBACK = "sm_90a"
"""Its rates rank configs on the architectures that have no file."""


def rates_of(kind: Callable[..., Rates], pipeline: str, arch: str) -> Rates:
    return cast(Rates, _read(kind, pipeline, arch))


def path_of(arch: str) -> Path:
    return FOLDER / f"{arch}.json"


def stored(arch: str) -> dict[str, dict[str, float]]:
    """By pipeline."""
    path = next(path for path in map(path_of, (arch, parts_of(arch)[1], _FALLBACK)) if path.exists())
    sections: dict[str, dict[str, float]] = json.loads(path.read_text())
    return sections


def forget() -> None:
    """Has the files read again."""
    _read.cache_clear()


@functools.cache
def _read(kind: Callable[..., object], pipeline: str, arch: str) -> object:
    return kind(**stored(arch)[pipeline])


def soft_max(sharpness: float, *times: float) -> float:
    return sum(time**sharpness for time in times) ** (1 / sharpness)  # type: ignore[no-any-return]
