"""A layer of so few tokens that sorting them would cost more than it saves; see include/ck_bquant/moe/slots.hpp."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ck_bquant.formats import FLOAT_DTYPES
from ck_bquant.gpu.config import NO_FUSION, Config, Fusion
from ck_bquant.gpu.instance import launch_of
from ck_bquant.gpu.launch import Launch
from ck_bquant.gpu.moe.launches import ID_TYPES
from ck_bquant.gpu.operands import KernelProblem
from ck_bquant.gpu.pipelines import Sizes
from ck_bquant.gpu.pipelines.decode import Decode
from ck_bquant.gpu.planner import runs_alone
from ck_bquant.gpu.target import Target
from ck_bquant.moe_problem import Experts
from ck_bquant.packing import ceil_div
from ck_bquant.problem import Problem, Strided
from ck_bquant.tensor import QuantTensor

_MOST_TOKENS = 8
_FEWEST_TURNS = 4
"""A slot gets more than one wave only if each then has this many tiles of K."""
_COMBINING_PREFETCH_K = 256
"""More would take the memory bus from the first kernel."""
_MOST_REPEATED_BYTES = 12e6
"""Of weights that two slots both read. They take about as long as the two launches that this route saves."""


@dataclass(frozen=True)
class Slots:
    tokens: int
    top_k: int
    ids: Strided
    weights: Strided


@dataclass(frozen=True)
class _SlotPipeline(Decode):
    id_dtype: torch.dtype
    weight_dtype: torch.dtype
    top_k: int
    combines: bool

    @property
    def headers(self) -> tuple[str, ...]:
        return (*super().headers, "moe/slots")

    @property
    def scheduler(self) -> str:
        slots = f"moe::Slots<{ID_TYPES[self.id_dtype]}, {FLOAT_DTYPES[self.weight_dtype]}, {self.top_k}>"
        return f"{slots}::{'Combined' if self.combines else 'Apart'}"

    def blocks(self, sizes: Sizes) -> int:
        return sizes.m * (1 if self.combines else self.top_k) * ceil_div(sizes.n, self.config.n)


@dataclass(frozen=True)
class SlotLayer:
    gate_up: Callable[..., None]
    down: Callable[..., None]
    between: tuple[int, int]
    between_dtype: torch.dtype
    copies_x: bool

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *parameters: Any) -> torch.Tensor:
        gate_up, down, gate_up_bias, down_bias = parameters
        if self.copies_x:
            x = x.clone(memory_format=torch.contiguous_format)
        rows, out = x.new_empty(*self.between, dtype=self.between_dtype), x.new_empty(*x.shape)
        self.gate_up(x.data_ptr(), 0, *_pointers(gate_up, gate_up_bias), ids.data_ptr(), rows.data_ptr(), 0)
        self.down(rows.data_ptr(), 0, *_pointers(down, down_bias), ids.data_ptr(), out.data_ptr(), weights.data_ptr())
        return out


def slot_launches(experts: Experts, dtype: torch.dtype, slots: Slots, target: Target) -> tuple[Launch, Launch] | None:
    """For contiguous tokens of `dtype`. None if the kernels do not serve this layer, or sorting is faster."""
    if not _repeats_little(experts, slots):
        return None
    first, second = experts.gemms(slots.tokens, dtype)
    first = replace(first, offsets=slots.ids)
    second = replace(second, out=Strided(dtype, (experts.hidden, 1)), offsets=slots.ids)
    fusion = Fusion.qin if experts.a_quant else NO_FUSION
    if not all(runs_alone(each, target, Decode.name, fusion) for each in (first, second.with_rows(slots.top_k + 1))):
        return None
    apart, combined = _fastest(first, slots, target, combines=False), _fastest(second, slots, target, combines=True)
    if not (apart and combined):
        return None
    return launch_of(apart, first), launch_of(combined, second, out_scales=slots.weights)


def _repeats_little(experts: Experts, slots: Slots) -> bool:
    """If each token chooses its experts at random."""
    share = min(1, slots.top_k / experts.count)
    repeats = slots.tokens * slots.top_k - experts.count * (1 - (1 - share) ** slots.tokens)
    expert_bytes = sum(
        each.shape[1] * each.shape[2] * each.element.bits / 8 for each in (experts.gate_up, experts.down)
    )
    return slots.tokens <= _MOST_TOKENS and repeats * expert_bytes <= _MOST_REPEATED_BYTES


def _fastest(problem: Problem, slots: Slots, target: Target, *, combines: bool) -> _SlotPipeline | None:
    """For one token, whose slots cost what one matrix does that holds their weights side by side."""
    types, top_k = KernelProblem.of(problem), slots.top_k
    sizes = Sizes(1, problem.n, problem.k * top_k) if combines else Sizes(1, problem.n * top_k, problem.k)
    dense = replace(types, is_grouped=False)
    configs = _combining(dense, target, top_k, problem.k) if combines else _apart(dense, target)
    best = min(
        (Decode(dense, each, target) for each in configs), key=lambda each: each.estimate_us(sizes), default=None
    )
    if best is None:
        return None
    return _SlotPipeline(types, best.config, target, slots.ids.dtype, slots.weights.dtype, top_k, combines)


def _for_one_row(problem: KernelProblem, target: Target) -> Iterator[Config]:
    return (each for each in Decode.candidates(problem, target, exhaustive=False) if each.m == 1)


def _apart(problem: KernelProblem, target: Target) -> Iterator[Config]:
    """The smallest ring leaves room for the second kernel's blocks, which then fetch their weights early."""
    return (each for each in _for_one_row(problem, target) if (each.k, each.stages) == (128, 2))


def _combining(problem: KernelProblem, target: Target, top_k: int, k: int) -> Iterator[Config]:
    for config in _for_one_row(problem, target):
        team_waves = max(1, min(config.waves // top_k, k // (_FEWEST_TURNS * config.k)))
        teams = replace(config, waves=top_k * team_waves, prefetch_k=_COMBINING_PREFETCH_K)
        yield from Decode.fullest(problem, teams, target)


def _pointers(weight: QuantTensor, bias: torch.Tensor | None) -> tuple[int, ...]:
    zeros = 0 if weight.zeros is None else weight.zeros.data_ptr()
    return weight.data.data_ptr(), weight.scales.data_ptr(), zeros, 0 if bias is None else bias.data_ptr()
