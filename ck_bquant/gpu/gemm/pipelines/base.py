"""What all pipelines have in common."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from typing import Any, ClassVar, Self

import torch

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.formats import E8M0
from ck_bquant.formats.descriptions import Quantized
from ck_bquant.formats.packing import ALIGNMENT
from ck_bquant.gpu.cxx_types import WHOLE_AXIS
from ck_bquant.gpu.gemm import schedulers
from ck_bquant.gpu.gemm.arguments import gemm_arguments
from ck_bquant.gpu.gemm.config import PLAIN, Config, Route
from ck_bquant.gpu.gemm.instance import Parts, gemm_instance
from ck_bquant.gpu.gemm.operands import (
    FINE_BLOCK_K,
    TUNED_BLOCK_K,
    KernelProblem,
    Layout,
    QuantizedType,
    Sizes,
    a_matrix,
    b_matrix,
)
from ck_bquant.gpu.gemm.pipelines.precise_a import in_16_bits
from ck_bquant.gpu.gemm.rates.cards import card_of
from ck_bquant.gpu.jit.launch import Instance, Launch
from ck_bquant.gpu.structs import Packed
from ck_bquant.gpu.target import WAVE_SIZE, Target
from ck_bquant.plan.backend import output_of
from ck_bquant.plan.launches import Buffer, Plan
from ck_bquant.plan.operands import GemmOperands
from ck_bquant.plan.problem import AVERAGING_OUTPUTS, Problem
from ck_bquant.plan.steps import Chain
from ck_bquant.scheme import Scheme

FRAGMENT_TOKENS = 8
FRAGMENT_BYTES = WAVE_SIZE * 16
"""The fp32 sums of a slab and eight tokens."""
PAIR_TABLE_BYTES = 256 * WAVE_SIZE * 4
"""See include/ck_bquant/tile/pair_table.hpp."""
REGISTERS_PER_SM = 65536
_RASTERS = (1, 2, 4, 16, 32)
_PREFETCH_DEPTHS = (0, 256, 512, 1024, 2048, 4096)
_LONGEST_WITH_PREFETCH_US = 60
"""Beyond this, the microsecond that a prefetch can save is lost in the noise."""
_MOST_SPLIT_ROWS = 1 << 30
WHOLE_CHUNKS = "K to fill whole 16-byte chunks"
_FUSABLE = "FP8 in blocks of 32, 64 or 128 along a row, with fp32 or e8m0 scales"

_IN_ROWS = "in contiguous rows that start on 16 bytes, or "

Rule = tuple[bool, str]
"""Whether a requirement holds, and its words."""


class Scaling(StrEnum):
    """As in include/ck_bquant/gemm/problem.hpp."""

    partial_sums = auto()
    weights = auto()
    pairs = auto()
    final_sums = auto()

    @staticmethod
    def set_by_blocks(problem: KernelProblem) -> Scaling | None:
        """Where B's blocks leave nothing to choose."""
        if problem.has_pair_scales:
            return Scaling.pairs
        if problem.b.has_fine_scales:
            return Scaling.weights
        return Scaling.final_sums if problem.b.block_k == WHOLE_AXIS else None


@dataclass(frozen=True)
class Lowering:
    """How one route of a pipeline takes a problem."""

    chain: Chain
    """Its problem is the kernel's."""
    unmet_need: str | None


@dataclass(frozen=True)
class Pipeline(ABC):
    """The class methods say which problems it takes, and how. An instance is one kernel."""

    problem: KernelProblem
    config: Config
    target: Target

    name: ClassVar[str]
    own_route: ClassVar[Route] = PLAIN
    """What all the routes of this class have."""
    splits_fp32: ClassVar[bool] = False
    """Whether it takes fp32 A as two terms of bf16. It must then heed `exact_weights`."""
    dense_scheduler: ClassVar[str] = "PersistentScheduler"
    arranges_waves: ClassVar[bool] = False
    """Whether its configs say how the waves share a tile."""

    @staticmethod
    def is_offered(target: Target) -> bool:
        """Whether it can be the fastest there. If not, it runs only when it is asked for."""
        return True

    @classmethod
    def routes(cls, problem: Problem) -> list[Route]:
        """Those that are worth estimating. Some may have an unmet need."""
        for_out = [PLAIN, *[Route.qout] * bool(problem.out_quant)]
        return [for_a | each for for_a in (PLAIN, *cls.routes_for_a(problem)) for each in for_out]

    @staticmethod
    def routes_for_a(problem: Problem) -> list[Route]:
        """Besides the plain one."""
        return []

    @classmethod
    def lowered(cls, problem: Problem, route: Route, target: Target) -> Lowering:
        chain = cls.chain(problem, route)
        left = chain.problem
        needs = [
            (cls.own_route == route & Route.shift, "no shift"),
            *cls.needs(left, target),
            (left.m <= problem.m or left.transposed or left.m < _MOST_SPLIT_ROWS, "M below 2^29 for fp32 A"),
            *[cls.a_quant_need(left.a_quant)] * (Route.qin in route),
            (Route.qout not in route or _is_fusable(left.out_quant), f"an out_quant of {_FUSABLE}"),
            (
                Route.swap not in route or left.transposed,
                "8-bit B along K in blocks that span rows or all of K, aligned output rows and no alternating gate",
            ),
        ]
        return Lowering(chain, first_broken(needs))

    @classmethod
    def chain(cls, problem: Problem, route: Route) -> Chain:
        """The steps that leave a problem for its kernel."""
        chain = cls._with_a_rounded(problem, route)
        chain = in_16_bits(chain) if cls.splits_fp32 else chain
        return chain if cls.reads_a_in_place(chain.problem) else chain.with_aligned_a()

    @classmethod
    def _with_a_rounded(cls, problem: Problem, route: Route) -> Chain:
        chain, a = Chain(problem).without_outer_scales_along_k(rounds_b=True), quantized_a(problem)
        if Route.qout not in route:
            chain = chain.without_out_quant()
        if not _fuses_activation(problem):
            chain = chain.without_activation()
        b = QuantizedType.of(chain.problem.b, -2)
        if Route.wide in route or not (a and not a.has_outer_scales and cls.multiplies_codes(a, b)):
            return chain.with_dense_a(may_round=Route.wide in route and not (a and cls.is_fast_on_codes(a, b)))
        return chain if Route.qin in route else chain.with_quantized_a()

    @staticmethod
    def multiplies_codes(a: QuantizedType, b: QuantizedType) -> bool:
        """Whether it takes this quantized A as it is; any other is widened first."""
        return False

    @staticmethod
    def is_fast_on_codes(a: QuantizedType, b: QuantizedType) -> bool:
        """If not, the `wide` route may round A to bf16."""
        return False

    @classmethod
    def a_quant_need(cls, scheme: Scheme | None) -> Rule:
        """Of its `qin` route."""
        return _is_fusable(scheme), f"an a_quant of {_FUSABLE}"

    @staticmethod
    def reads_a_in_place(problem: Problem) -> bool:
        """Any other A is copied first."""
        return True

    @staticmethod
    @abstractmethod
    def needs(problem: Problem, target: Target) -> list[Rule]:
        """What it asks of a problem, whatever the config."""

    @classmethod
    @abstractmethod
    def candidates(cls, problem: KernelProblem, target: Target, *, exhaustive: bool) -> Iterator[Config]:
        """The configs that the planner chooses from, or all that are worth timing. Some may have a fault."""

    @abstractmethod
    def tile_rules(self) -> list[Rule]: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @abstractmethod
    def blocks(self, sizes: Sizes) -> int: ...

    @abstractmethod
    def estimate_us(self, sizes: Sizes) -> float:
        """Good for ranking configs."""

    @abstractmethod
    def policy_fields(self) -> Mapping[str, int | str]:
        """As Parts.policy."""

    @abstractmethod
    def variants(self, sizes: Sizes, us: float) -> list[Config]:
        """Configs with the same kernel that are worth timing, if this one takes `us`."""

    @property
    def headers(self) -> tuple[str, ...]:
        return "gemm/kernel", f"gemm/{self.name}_pipeline"

    @property
    def scheduler(self) -> str:
        return "GroupedScheduler" if self.problem.is_grouped else self.dense_scheduler

    @property
    def threads(self) -> int:
        return self.config.waves * self.target.wave_size

    @property
    def epilogue(self) -> str:
        return "TransposedEpilogue" if self.problem.transposed else "ActivationEpilogue"

    @property
    def instance(self) -> Instance:
        return _instance_of(self)

    def append(self, chain: Chain, plan: Plan, operands: GemmOperands) -> Buffer[Any]:
        """The launches for what the chain leaves, and for any steps of its own. Returns their output."""
        out = output_of(plan, chain.problem, operands)
        schedule = (
            schedulers.grouped(operands.offsets, chain.problem)
            if operands.offsets
            else self.schedule(Sizes.of(chain.problem))
        )
        plan.launches.append(self.launch(chain.problem, replace(operands, out=out), schedule))
        return out

    def schedule(self, sizes: Sizes) -> Packed:
        """The arguments of its dense scheduler."""
        return schedulers.persistent(ceil_div(sizes.m, self.config.m), self.n_tiles(sizes), self.config.raster)

    def launch(self, problem: Problem, operands: GemmOperands, schedule: Packed) -> Launch:
        c = self.config
        arguments = self.joined(gemm_arguments(problem, operands, self.problem.halves, c.prefetch_k), schedule)
        # Larger clusters cannot use every multiprocessor.
        return Launch.of(
            self.instance, self.blocks(Sizes.of(problem)), arguments, cluster=c.cluster, spreads=c.cluster <= 2
        )

    def joined(self, gemm: Packed, schedule: Packed) -> Packed:
        """The kernel's Args."""
        return (gemm + schedule).padded(8)

    def rasters(self, sizes: Sizes) -> list[Config]:
        c, m_tiles = self.config, ceil_div(sizes.m, self.config.m)
        heights = {min(raster, m_tiles) for raster in _RASTERS} - {min(c.raster, m_tiles)}
        return [replace(c, raster=height) for height in sorted(heights) if not self.problem.is_grouped]

    def prefetch_depths(self, sizes: Sizes, us: float) -> list[Config]:
        if self.problem.is_grouped or us >= _LONGEST_WITH_PREFETCH_US:
            return []
        c = self.config
        return [replace(c, prefetch_k=depth) for depth in _PREFETCH_DEPTHS if depth <= sizes.k // c.split_k]

    def for_sizes(self, sizes: Sizes) -> Config:
        """The config, with any run-time fields chosen for these sizes."""
        return self.config

    def fitted(self) -> Self:
        """With any size that is only an upper bound cut down to what the GPU has room for."""
        return self

    def fault(self) -> str | None:
        """Why this config cannot run, or None."""
        limit = self.target.shared_bytes_per_block(max(self.config.blocks_per_sm, 1))
        if (fault := self.shape_fault()) or self.shared_bytes <= limit:
            return fault
        return f"{self.shared_bytes} bytes of shared memory, where a block has {limit}"

    def shape_fault(self) -> str | None:
        c = self.config
        counts = (
            c.m,
            c.n,
            c.k,
            c.waves,
            c.stages,
            c.split_k,
            c.multicast,
            c.blocks_per_sm,
            c.raster,
            c.waves_m,
            c.waves_k,
        )
        if min(counts) < 1 or c.blocks_per_sm > 8 or c.raster > 64:
            return "sizes of at least 1, occ of at most 8 and raster of at most 64"
        if self.threads * c.blocks_per_sm * 64 > REGISTERS_PER_SM:
            return "at most 1024 threads on a multiprocessor"
        if c.waves_m * c.waves_k > 1 and not self.arranges_waves:
            return "no wm or wk"
        return first_broken(self.tile_rules())

    def n_tiles(self, sizes: Sizes) -> int:
        """Blocks that share their loads of A have one between them."""
        return ceil_div(sizes.n, self.config.n * self.config.multicast)

    def most_tiles(self, sizes: Sizes) -> int:
        """Counted in blocks, so a cluster's tile counts once for each of them."""
        c = self.config
        # Each group, and the rows past the last, may end in a part-filled tile.
        partly_filled = sizes.groups + 1 if self.problem.is_grouped else 1
        m_tiles = min(sizes.m, (sizes.m + partly_filled * (c.m - 1)) // c.m)
        return m_tiles * self.n_tiles(sizes) * c.cluster

    def weight_bytes(self, n: int, k: int) -> int:
        return self.problem.b.element.bytes_for(n * k)

    def memory_bytes(self, sizes: Sizes) -> float:
        """What must cross the memory bus, with the weights cold and the activations partly in L2."""
        if self.problem.transposed:
            sizes = Sizes(sizes.n, sizes.m, sizes.k)
        activations = sizes.m * (sizes.k * self.problem.token_bytes + sizes.n * self.problem.out_dtype.itemsize)
        return sizes.active_groups * self.weight_bytes(sizes.n, sizes.k) + activations / 2

    def tensor_us(self, products: float) -> float:
        """For so many of two 16-bit values, spread over the whole card."""
        return 2 * products / card_of(self.target).wave_operations_per_us

    def decode_instructions(self, *, to_bf16: bool) -> int:
        """A wave's count for turning a slab's 128 of K into 16-bit values, from the assembler's listings."""
        p = self.problem
        if p.b.element.name.endswith("fnuz"):
            return 192
        if p.b.has_fine_scales:
            return 166 + (0 if p.b_layout is Layout.shuffled else 40)
        if not p.b.element.is_exact_in_16_bits:
            return 200 if p.b_layout is Layout.shuffled else 400
        if p.b.element.is_squeezed and p.b_layout is Layout.shuffled_across:
            return 130 if p.b.element.bytes_for(4) == 1 else 230  # two bits take one load for a word, others three
        if p.b.element.is_squeezed:
            return 84 if p.b.element.field.shares_bytes else 100
        if not p.b.element.shares_bytes:
            return 144 if to_bf16 else 48
        return (74 if p.b.element.is_integer else 138) + (0 if p.b_layout is Layout.shuffled else 40)


def first_broken(rules: list[Rule]) -> str | None:
    return next((words for holds, words in rules if not holds), None)


def quantized_a(problem: Problem) -> QuantizedType | None:
    """A's type once it is quantized, if it ever is."""
    a = Chain(problem).with_quantized_a().problem.a
    return QuantizedType.of(a, -1) if isinstance(a, Quantized) else None


def is_tuned_fp8(a: QuantizedType) -> bool:
    return a.element.name in ("e4m3", "e5m2") and a.block_k % TUNED_BLOCK_K == 0


def is_tuned_int8(a: QuantizedType) -> bool:
    return a.element.name == "int8" and a.block_k % TUNED_BLOCK_K == 0


def tuned_needs(problem: Problem, *, takes_pair_scales: bool = False) -> list[Rule]:
    types = KernelProblem.of(problem)
    has_pairs = takes_pair_scales and types.has_pair_scales
    has_layout = b_matrix(problem.b) is not None and (has_pairs or types.b_layout is not Layout.shuffled_across)
    has_steps = types.b.has_short_runs and types.b_layout is Layout.shuffled and not types.needs_pair_scales
    has_blocks = types.b.block_k % TUNED_BLOCK_K == 0 or has_pairs or has_steps or types.b.has_fine_scales
    is_exact_enough = types.b.element.is_exact_in_16_bits or problem.may_round_an_operand
    return [
        (problem.a_data.dtype.itemsize <= 2, "A in bf16, fp16, FP8 or int8"),
        (has_blocks, f"blocks that are multiples of {TUNED_BLOCK_K} along K, or of {FINE_BLOCK_K} if preshuffled"),
        (is_exact_enough, f"an N of at least {AVERAGING_OUTPUTS}, as it rounds {types.b.element.name}'s values"),
        (has_layout, f"B {'' if types.b.element.is_squeezed else _IN_ROWS}preshuffled along K"),
    ]


def has_rows_of_a(problem: Problem) -> bool:
    return KernelProblem.of(problem).a_layout is Layout.along_k and a_matrix(problem) is not None


def chunks_of_a_need(problem: Problem) -> Rule:
    """Of a pipeline whose threads copy A along K, 16 bytes at a time."""
    return problem.k * min(problem.a_data.dtype.itemsize, 2) % ALIGNMENT == 0, WHOLE_CHUNKS


@functools.lru_cache(maxsize=1 << 12)
def _instance_of(p: Pipeline) -> Instance:
    parts = Parts(p.headers, p.policy_fields(), p.scheduler, p.epilogue, p.threads, p.shared_bytes)
    return gemm_instance(p.problem, p.config, parts)


def _is_fusable(scheme: Scheme | None) -> bool:
    return (
        scheme is not None
        and scheme.element in ("e4m3", "e5m2")
        and scheme.block in ((1, 32), (1, 64), (1, 128))
        and scheme.scale_dtype in (torch.float32, E8M0)
    )


def _fuses_activation(problem: Problem) -> bool:
    """A tile takes rows from both halves of B, so the second must start as evenly as the first."""
    if not problem.activation or problem.activation.gate != "halves":
        return True
    return problem.n // 2 % max(TUNED_BLOCK_K, math.gcd(128, QuantizedType.of(problem.b, -2).block_rows or 1)) == 0
