"""For each pipeline: what it takes, and the shared memory, threads, blocks and tensor maps that it needs."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch

from ck_bquant.gpu.arguments import OPERANDS, TENSOR_MAP_BYTES
from ck_bquant.gpu.config import Config
from ck_bquant.gpu.launch import TensorMap
from ck_bquant.gpu.operands import TUNED_BLOCK_K, ByteMatrix, KernelProblem, Layout, a_matrix, b_matrix
from ck_bquant.gpu.shuffle import SLAB_ROWS
from ck_bquant.gpu.target import WAVE_SIZE, Target
from ck_bquant.packing import ceil_div, round_up
from ck_bquant.problem import Problem

FRAGMENT_TOKENS = 8
FRAGMENT_BYTES = WAVE_SIZE * 16
"""The fp32 sums of a slab and eight tokens."""
GROUP_WAVES = 4
_REGISTERS_PER_SM = 65536

Rule = tuple[bool, str]
"""Whether a requirement holds, and its words."""


@dataclass(frozen=True)
class Pipeline(ABC):
    problem: KernelProblem
    config: Config
    target: Target

    header: ClassVar[str]
    template: ClassVar[str]
    scheduler: ClassVar[str] = "PersistentScheduler"
    a_layouts: ClassVar[tuple[Layout, ...]] = ()
    """Those that it reads from aligned rows only; any other A is copied first. Empty if it reads every A."""

    @staticmethod
    def needs(problem: Problem, target: Target) -> list[Rule]:
        """What it asks of a problem, whatever the config."""
        return []

    @abstractmethod
    def tile_rules(self) -> list[Rule]: ...

    @property
    @abstractmethod
    def shared_bytes(self) -> int: ...

    @abstractmethod
    def blocks(self, m: int, n: int) -> int: ...

    @property
    def threads(self) -> int:
        return self.config.waves * WAVE_SIZE

    @property
    def stages_out(self) -> bool:
        return False

    def tensor_maps(self, problem: Problem) -> tuple[TensorMap, ...]:
        return ()

    def fault(self) -> str | None:
        """Why this config cannot run, or None."""
        c = self.config
        counts = (c.m, c.n, c.k, c.waves, c.stages, c.split_k, c.multicast, c.blocks_per_sm, c.raster)
        if min(counts) < 1 or c.blocks_per_sm > 8 or c.raster > 64:
            return "sizes of at least 1, occ of at most 8 and raster of at most 64"
        if fault := first_broken(self.tile_rules()):
            return fault
        limit = self.target.shared_bytes_per_block(c.blocks_per_sm)
        return first_broken(
            [
                (self.shared_bytes <= limit, f"{self.shared_bytes} bytes of shared memory, where a block has {limit}"),
                (self.threads * c.blocks_per_sm * 64 <= _REGISTERS_PER_SM, "at most 1024 threads on a multiprocessor"),
            ]
        )

    def tiles(self, m: int, n: int) -> int:
        """Counted in blocks, so a cluster's tile counts once for each of them."""
        c = self.config
        return ceil_div(m, c.m) * ceil_div(n, c.n * c.multicast) * c.cluster

    @property
    def _weight_tile_bytes(self) -> int:
        return self.config.n * self.config.k * self.problem.element.bits // 8

    @property
    def _scale_bytes_per_row(self) -> int:
        """Of one tile of K, widened to 32 bits."""
        k = self.config.k
        return k // self.problem.scale_run(k) * (8 if self.problem.has_zeros else 4)


class Portable(Pipeline):
    header = "portable_pipeline"
    template = "PortablePipeline"

    def tile_rules(self) -> list[Rule]:
        c = self.config
        return [
            (c.waves in (4, 8), "4 or 8 waves"),
            (c.m in (16, 32, 64, 128) and c.m >= 4 * c.waves, "m of 16, 32, 64 or 128, and at least 4 for each wave"),
            (c.n in (64, 128) and c.k in (32, 64, 128), "n of 64 or 128, and k of 32, 64 or 128"),
            (c.stages == c.cluster == 1, "no stages, split or multicast"),
        ]

    @property
    def shared_bytes(self) -> int:
        c = self.config
        return (c.m + c.n) * c.k * (2 if self.problem.a_dtype == torch.bfloat16 else 4)

    def blocks(self, m: int, n: int) -> int:
        return self.tiles(m, n)


class Decode(Pipeline):
    header = "decode_pipeline"
    template = "DecodePipeline"
    scheduler = "BalancedScheduler"
    a_layouts = (Layout.along_k,)

    @staticmethod
    def needs(problem: Problem, target: Target) -> list[Rule]:
        along_k = KernelProblem.of(problem).b_layout is not Layout.across_k
        return [
            *_tuned_needs(problem),
            (along_k, "B contiguous along K, or preshuffled"),
            (
                problem.k * (16 if problem.b.shuffle else problem.b.element.bits) % 128 == 0,
                "K to fill whole 16-byte chunks",
            ),
        ]

    def tile_rules(self) -> list[Rule]:
        c = self.config
        return [
            (c.m in (1, 2, 4, 8, 16, 32), "m to be a power of two up to 32"),
            (c.n % SLAB_ROWS == 0 and c.k in (64, 128, 256), "n to be a multiple of 16, and k 64, 128 or 256"),
            (self._fragments <= c.waves, "a wave for every 16 x 8 outputs"),
            (c.stages <= 8 and c.cluster == 1, "at most 8 stages, and no split or multicast"),
        ]

    @property
    def shared_bytes(self) -> int:
        c = self.config
        ring = c.stages * (self._weight_tile_bytes + c.m * c.k * 2)
        scales = self._scale_bytes_per_row * round_up(c.n, WAVE_SIZE)
        return c.waves * (max(ring, self._fragments * FRAGMENT_BYTES) + scales)

    def blocks(self, m: int, n: int) -> int:
        parts = min(round_up(ceil_div(n, self.config.n), self.target.multiprocessors), ceil_div(n, SLAB_ROWS))
        return ceil_div(m, self.config.m) * parts

    @property
    def _fragments(self) -> int:
        return self.config.n // SLAB_ROWS * ceil_div(self.config.m, FRAGMENT_TOKENS)


class Hopper(Pipeline):
    header = "hopper_pipeline"
    template = "HopperPipeline"
    a_layouts = (Layout.along_k, Layout.across_k)

    @staticmethod
    def needs(problem: Problem, target: Target) -> list[Rule]:
        return [(target.is_hopper, "an sm_90 GPU"), *_tuned_needs(problem)]

    def tile_rules(self) -> list[Rule]:
        c = self.config
        narrowest = FRAGMENT_TOKENS if self.problem.a_layout is Layout.along_k and c.multicast == 1 else 16
        return [
            (c.m == narrowest or (c.m % 16 == 0 and c.m <= 256), f"m of {narrowest}, or a multiple of 16 up to 256"),
            (c.waves in (4, 8, 12, 16), "4, 8, 12 or 16 waves"),
            (c.n in (16 * c.waves, 32 * c.waves) and c.n <= 256, "n of 16 or 32 for each wave, up to 256"),
            (c.k in (64, 128, 256) and 2 <= c.stages <= 32, "k of 64, 128 or 256, and 2 to 32 stages"),
            (c.split_k <= 8 and c.multicast <= 2, "a split of at most 8 and a multicast of at most 2"),
            (c.split_k == 1 or c.multicast == 1, "either a split or a multicast"),
            # The assembler wants one wgmma to fit the registers that a thread starts with.
            (c.m // 2 + 32 <= self._launch_registers, "more registers than a thread starts with"),
            (self._needed_registers <= self._consumer_registers, "more registers than a thread has"),
        ]

    @property
    def threads(self) -> int:
        return (self.config.waves + GROUP_WAVES) * WAVE_SIZE

    @property
    def stages_out(self) -> bool:
        """For a narrow tile the extra barriers cost more than the wide stores save."""
        c, p = self.config, self.problem
        return p.aligned_out_rows and p.out_dtype.itemsize == 2 and c.split_k == 1 and c.m >= 64 and not c.direct

    @property
    def stage_bytes(self) -> int:
        c = self.config
        return c.m * c.k * 2 + self._weight_tile_bytes + self._scale_bytes_per_row * c.n + 16

    @property
    def shared_bytes(self) -> int:
        c = self.config
        inboxes = ceil_div(self._fragments, c.split_k) * (c.split_k - 1) * FRAGMENT_BYTES * c.waves
        writer = c.m * c.n * 2 if self.stages_out else max(inboxes, 16)
        return c.stages * self.stage_bytes + writer + 8 * c.waves

    def blocks(self, m: int, n: int) -> int:
        c = self.config
        if c.fill:
            return round_up(self.tiles(m, n), c.fill // c.cluster * c.cluster)
        if c.split_k > 1:
            return self.tiles(m, n)
        return min(self.tiles(m, n), round_up(self.target.multiprocessors * c.blocks_per_sm, c.cluster))

    def tensor_maps(self, problem: Problem) -> tuple[TensorMap, ...]:
        c, p = self.config, self.problem
        a, b = a_matrix(problem), b_matrix(problem.b)
        assert a is not None and b is not None
        rows, width = (c.m, c.k) if p.a_layout is Layout.along_k else (c.k, c.m)
        a_map = _swizzled_map(0, "a", a, 2, rows // c.multicast, width * 2)
        if p.b_layout is Layout.shuffled:
            box = (c.k, c.n // SLAB_ROWS)
            b_map = TensorMap(TENSOR_MAP_BYTES, OPERANDS.index("b"), 8, (b.row_bytes // 8, b.rows), b.pitch, box, 0)
        else:
            rows, width = (c.n, c.k) if p.b_layout is Layout.along_k else (c.k, c.n)
            b_map = _swizzled_map(1, "b", b, 1, rows, width * p.element.bits // 8)
        if not self.stages_out:
            return a_map, b_map
        out = ByteMatrix(problem.m, problem.n * 2, max(problem.out.strides[0], problem.n) * 2)
        return a_map, b_map, _swizzled_map(2, "out", out, 2, c.m, c.n * GROUP_WAVES // c.waves * 2)

    @property
    def _slabs_per_wave(self) -> int:
        return self.config.n // SLAB_ROWS // self.config.waves

    @property
    def _fragments(self) -> int:
        return self._slabs_per_wave * self.config.m // FRAGMENT_TOKENS

    @property
    def _needed_registers(self) -> int:
        """The sums, two chunks of weights, and addresses."""
        c, p = self.config, self.problem
        has_partial_sums = p.block_k != 0 and (p.a_dtype != torch.bfloat16 or c.m <= c.partial)
        return self._fragments * 4 * (1 + has_partial_sums) + self._slabs_per_wave * min(c.k // 4, 32) + 24

    @property
    def _launch_registers(self) -> int:
        return _REGISTERS_PER_SM // (self.threads * self.config.blocks_per_sm) // 8 * 8

    @property
    def _consumer_registers(self) -> int:
        groups = self.config.waves // GROUP_WAVES
        at_launch = self._launch_registers
        return min(248, (at_launch * (groups + 1) - (56 if at_launch > 96 else 48)) // groups // 8 * 8)


PIPELINE_TYPES: dict[str, type[Pipeline]] = {"portable": Portable, "decode": Decode, "hopper": Hopper}


def first_broken(rules: list[Rule]) -> str | None:
    return next((words for holds, words in rules if not holds), None)


def _tuned_needs(problem: Problem) -> list[Rule]:
    return [
        (problem.a.dtype.itemsize == 2, "A in bf16 or fp16"),
        (
            KernelProblem.of(problem).block_k % TUNED_BLOCK_K == 0,
            f"blocks that are multiples of {TUNED_BLOCK_K} along K",
        ),
        (b_matrix(problem.b) is not None, "B in contiguous rows that start on 16 bytes, or preshuffled along K"),
    ]


def _swizzled_map(index: int, operand: str, matrix: ByteMatrix, item: int, rows: int, row_bytes: int) -> TensorMap:
    """The map whose box is one panel of SharedTile<rows, row_bytes>."""
    panel = math.gcd(row_bytes, 128)
    shape = (matrix.row_bytes // item, matrix.rows)
    return TensorMap(
        index * TENSOR_MAP_BYTES, OPERANDS.index(operand), item, shape, matrix.pitch, (panel // item, rows), panel
    )
