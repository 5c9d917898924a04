"""The activations of a GEMM's epilogue; include/ck_bquant/numeric/activation.hpp has the same list."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Literal, NamedTuple

import torch
from torch.nn import functional

Gate = Literal["halves", "interleaved"]


class Clamp(NamedTuple):
    """The constants of gate x sigmoid(alpha x gate) x (up + beta), where gate <= limit and |up| <= limit."""

    limit: float = math.inf
    alpha: float = 1.0
    beta: float = 0.0


_USUAL_CLAMPS = {"swiglu": Clamp(), "clamped_swiglu": Clamp(7.0, 1.702, 1.0)}
_FP32 = torch.finfo(torch.float32)


@dataclass(frozen=True, eq=False)
class Activation:
    name: str
    function: Callable[[torch.Tensor], torch.Tensor] = field(repr=False)  # its address would get into cache keys
    """In torch ops, over the last axis."""
    gate: Gate | None = None
    """Where a gated activation finds its two inputs, the gate first. It halves the last axis."""
    clamp: Clamp | None = None
    """Where its name gives other constants than the usual ones."""

    @property
    def kind(self) -> str:
        """Its name without the constants."""
        return self.name.partition("(")[0]

    @property
    def is_gated(self) -> bool:
        return self.gate is not None

    def __reduce__(self) -> tuple[Callable[[str], "Activation"], tuple[str]]:
        return activation_named, (self.name,)


def _gated(function: Callable[[torch.Tensor], torch.Tensor], sums: torch.Tensor) -> torch.Tensor:
    gate, up = _inputs_of("halves", sums)
    return function(gate) * up


def _inputs_of(order: Gate | None, sums: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The gradient of two slices would be two tensors of the whole size, which are then added."""
    half = sums.shape[-1] // 2
    sizes, axis = ((2, half), -2) if order == "halves" else ((half, 2), -1)
    return torch.unbind(sums.unflatten(-1, sizes), axis)


def _clamped(clamp: Clamp, order: Gate | None, sums: torch.Tensor) -> torch.Tensor:
    (limit, alpha, beta), (gate, up) = clamp, _inputs_of(order, sums)
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + beta) * gate * torch.sigmoid(alpha * gate)


_gelu_tanh = partial(functional.gelu, approximate="tanh")

ACTIVATIONS = {
    activation.name: activation
    for activation in (
        Activation("relu", functional.relu),
        Activation("silu", functional.silu),
        Activation("gelu", functional.gelu),
        Activation("gelu_tanh", _gelu_tanh),
        Activation("swiglu", partial(_gated, functional.silu), "halves"),
        Activation("geglu", partial(_gated, functional.gelu), "halves"),
        Activation("geglu_tanh", partial(_gated, _gelu_tanh), "halves"),
        Activation("clamped_swiglu", partial(_clamped, _USUAL_CLAMPS["clamped_swiglu"], "interleaved"), "interleaved"),
    )
}


def activation_named(name: str) -> Activation:
    """One of ACTIVATIONS, or a SwiGLU with its own constants, as in "swiglu(limit=7, alpha=1.702, beta=1)"."""
    usual = kind_named(name)
    return usual if name == usual.name else _with_listed_constants(usual, name)


def kind_named(name: str) -> Activation:
    """`activation_named`, but for any constants. Unlike that, a compiler can trace it."""
    if not isinstance(name, str) or name.partition("(")[0] not in ACTIVATIONS:
        raise ValueError(f"activation is {name!r}; expected one of {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name.partition("(")[0]]


def name_with_constants(kind: str, **constants: float | None) -> str:
    """Those that are None keep their usual values."""
    listed = ", ".join(f"{key}={float(value)!r}" for key, value in constants.items() if value is not None)
    return f"{kind}({listed})" if listed else kind


def _with_listed_constants(usual: Activation, name: str) -> Activation:
    if usual.name not in _USUAL_CLAMPS:
        raise ValueError(f"activation is {name!r}; expected constants only after {' or '.join(_USUAL_CLAMPS)}")
    try:
        (listed,) = re.findall(r"^\w+\((.*)\)$", name)
        pairs = [each.split("=") for each in listed.split(",")]
        constants = {key.strip(): float(value) for key, value in pairs}
    except ValueError:
        pairs, constants = [], {}
    if not constants or len(constants) < len(pairs) or constants.keys() - Clamp._fields:
        raise ValueError(f"activation is {name!r}; expected some or all of {usual.name}(limit=7, alpha=1.702, beta=1)")
    limit, alpha, beta = clamp = _USUAL_CLAMPS[usual.name]._replace(**constants)
    sizes = (0 if limit == math.inf else limit), abs(alpha), abs(beta)
    if not (limit >= _FP32.tiny and all(size <= _FP32.max for size in sizes)):
        raise ValueError(f"activation is {name!r}; expected a positive limit, and constants that are finite in fp32")
    return usual if clamp == _USUAL_CLAMPS[usual.name] else _with_clamp(usual, clamp)


@cache  # activations are compared by identity
def _with_clamp(usual: Activation, clamp: Clamp) -> Activation:
    name = name_with_constants(usual.name, **clamp._asdict())
    return replace(usual, name=name, function=partial(_clamped, clamp, usual.gate), clamp=clamp)
