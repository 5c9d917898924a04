"""What all pipelines have in common."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

from ck_bquant.gpu.config import Config
from ck_bquant.gpu.launch import TensorMap
from ck_bquant.gpu.operands import TUNED_BLOCK_K, KernelProblem, Layout, QuantizedType, b_matrix
from ck_bquant.gpu.target import WAVE_SIZE, Target
from ck_bquant.packing import ceil_div
from ck_bquant.problem import Problem

FRAGMENT_TOKENS = 8
FRAGMENT_BYTES = WAVE_SIZE * 16
"""The fp32 sums of a slab and eight tokens."""
REGISTERS_PER_SM = 65536

Rule = tuple[bool, str]
"""Whether a requirement holds, and its words."""


@dataclass(frozen=True)
class Sizes:
    m: int
    n: int
    """All the rows of B, whether or not a gate halves them."""
    k: int
    groups: int = 1

    @staticmethod
    def of(problem: Problem) -> Sizes:
        return Sizes(problem.m, problem.n, problem.k, problem.groups)

    @property
    def active_groups(self) -> float:
        """How many groups have rows, if rows fall into them at random."""
        return self.groups * (1 - (1 - 1 / self.groups) ** self.m)

    def likely_m_tiles(self, tile_m: int) -> float:
        if self.groups == 1:
            return ceil_div(self.m, tile_m)
        # A group needs another tile for each multiple of tile_m that it exceeds. Its size is taken to be normal, and
        # somewhat more spread than chance alone would make it.
        mean = self.m / self.groups
        spread = math.sqrt(2 * mean) + 0.05 * mean
        if spread > tile_m:
            return self.m / tile_m + self.active_groups / 2
        certain = max(0, int((mean - 4 * spread) / tile_m))
        chances = (
            math.erfc((i * tile_m + 0.5 - mean) / spread / math.sqrt(2)) / 2 for i in range(certain + 1, certain + 10)
        )
        return self.active_groups + self.groups * (certain + sum(chances))


@dataclass(frozen=True)
class Pipeline(ABC):
    problem: KernelProblem
    config: Config
    target: Target

    name: ClassVar[str]
    dense_scheduler: ClassVar[str] = "PersistentScheduler"

    @staticmethod
    def multiplies_fp8(a: QuantizedType, b: QuantizedType) -> bool:
        """Whether it takes this quantized A as it is; any other is widened first."""
        return False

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
        """Good for ranking configs. The constants were fitted on an H100."""

    @property
    def headers(self) -> tuple[str, ...]:
        return "gemm/kernel", f"gemm/{self.name}_pipeline"

    @property
    def scheduler(self) -> str:
        return "GroupedScheduler" if self.problem.is_grouped else self.dense_scheduler

    @property
    def threads(self) -> int:
        return self.config.waves * self.target.wave_size

    def policy_fields(self) -> Mapping[str, int | str]:
        """Those beyond the config's, in the order in which Policy declares them."""
        return {}

    def tensor_maps(self, problem: Problem) -> tuple[TensorMap, ...]:
        return ()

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
        counts = (c.m, c.n, c.k, c.waves, c.stages, c.split_k, c.multicast, c.blocks_per_sm, c.raster)
        if min(counts) < 1 or c.blocks_per_sm > 8 or c.raster > 64:
            return "sizes of at least 1, occ of at most 8 and raster of at most 64"
        if self.threads * c.blocks_per_sm * 64 > REGISTERS_PER_SM:
            return "at most 1024 threads on a multiprocessor"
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
        return n * k * self.problem.b.element.bits // 8

    def memory_bytes(self, sizes: Sizes) -> float:
        """What must cross the memory bus, with the weights cold and the activations partly in L2."""
        if self.problem.transposed:
            sizes = Sizes(sizes.n, sizes.m, sizes.k)
        activations = sizes.m * (sizes.k * self.problem.token_bytes + sizes.n * self.problem.out_dtype.itemsize)
        return sizes.active_groups * self.weight_bytes(sizes.n, sizes.k) + activations / 2

    def decode_instructions(self, *, to_bf16: bool) -> int:
        """A wave's count for turning a slab's 128 of K into 16-bit values, from the assembler's listings."""
        p = self.problem
        if p.b.element.bits == 8:
            return 144 if to_bf16 else 48
        return (74 if p.b.element.default_zero else 138) + (0 if p.b_layout is Layout.shuffled else 40)


def first_broken(rules: list[Rule]) -> str | None:
    return next((words for holds, words in rules if not holds), None)


def is_tuned_fp8(a: QuantizedType) -> bool:
    return a.element.name in ("e4m3", "e5m2") and a.block_k % TUNED_BLOCK_K == 0


def tuned_needs(problem: Problem) -> list[Rule]:
    block_k = QuantizedType.of(problem.b, -2).block_k
    return [
        (problem.a_data.dtype.itemsize <= 2, "A in bf16, fp16 or FP8"),
        (block_k % TUNED_BLOCK_K == 0, f"blocks that are multiples of {TUNED_BLOCK_K} along K"),
        (b_matrix(problem.b) is not None, "B in contiguous rows that start on 16 bytes, or preshuffled along K"),
    ]
