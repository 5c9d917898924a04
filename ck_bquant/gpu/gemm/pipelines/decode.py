"""The decode pipeline; see include/ck_bquant/gemm/decode_pipeline.hpp."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch

from ck_bquant.base.arithmetic import ceil_div, round_up
from ck_bquant.formats.packing import ALIGNMENT
from ck_bquant.gpu.cxx_types import WHOLE_AXIS
from ck_bquant.gpu.gemm import schedulers
from ck_bquant.gpu.gemm.config import Config, Route
from ck_bquant.gpu.gemm.operands import KernelProblem, Layout, QuantizedType, Sizes
from ck_bquant.gpu.gemm.pipelines.base import (
    FRAGMENT_BYTES,
    FRAGMENT_TOKENS,
    PAIR_TABLE_BYTES,
    REGISTERS_PER_SM,
    WHOLE_CHUNKS,
    Pipeline,
    Rule,
    chunks_of_a_need,
    has_rows_of_a,
    is_tuned_fp8,
    is_tuned_int8,
    quantized_a,
    tuned_needs,
)
from ck_bquant.gpu.gemm.pipelines.decode_costs import DecodeRates, DecodeWork
from ck_bquant.gpu.gemm.rates import rates_of
from ck_bquant.gpu.gemm.shuffle import SLAB_ROWS
from ck_bquant.gpu.structs import Packed
from ck_bquant.gpu.target import WAVE_SIZE, Target
from ck_bquant.plan.problem import Problem
from ck_bquant.scheme import Scheme

_MOST_REGISTERS = 255
_IDLE_BLOCK_US = 1.0
"""About what a block takes to read the offsets and find that it has no tile."""
_PREFETCHED_BYTES = 5_000_000
"""About what memory delivers between two kernels. More would hold up the first loads."""


class Decode(Pipeline):
    name = "decode"
    splits_fp32 = True
    dense_scheduler = "BalancedScheduler"

    @staticmethod
    def routes_for_a(problem: Problem) -> list[Route]:
        return [Route.qin] * bool(problem.a_quant) + [Route.wide] * (quantized_a(problem) is not None)

    @staticmethod
    def multiplies_codes(a: QuantizedType, b: QuantizedType) -> bool:
        return (is_tuned_fp8(a) or is_tuned_int8(a)) and not b.has_short_runs

    is_fast_on_codes = multiplies_codes

    @classmethod
    def a_quant_need(cls, scheme: Scheme | None) -> Rule:
        holds = (
            scheme is not None
            and scheme.element in ("e4m3", "e5m2", "int8")
            and scheme.block in ((1, 32), (1, 64), (1, 128), (1, -1))
            and not scheme.outer_scale
        )
        return holds, "an a_quant of FP8 or int8, by row or in blocks of 32, 64 or 128 along one"

    @staticmethod
    def reads_a_in_place(problem: Problem) -> bool:
        return has_rows_of_a(problem)

    @staticmethod
    def needs(problem: Problem, target: Target) -> list[Rule]:
        return [
            (not target.is_amd, "an NVIDIA GPU"),
            *tuned_needs(problem),
            (KernelProblem.of(problem).b_layout is not Layout.across_k, "B contiguous along K, or preshuffled"),
            chunks_of_a_need(problem),
            (problem.b.shuffle is not None or problem.b.element.fills(problem.k, ALIGNMENT), WHOLE_CHUNKS),
            (not problem.out_quant, "out_quant to run apart"),
        ]

    @classmethod
    def candidates(cls, problem: KernelProblem, target: Target, *, exhaustive: bool) -> Iterator[Config]:
        depths = ((128, 2), (128, 3), (256, 2))
        for m, n, waves, (k, stages) in itertools.product(
            (1, 2, 4, 8, 16, 32), (16, 32, 48, 64), (2, 4, 8, 16), depths
        ):
            pointless = (
                waves == 2 and not problem.is_grouped,
                k == 256 and (n > 32 or m > 8),
                (n, waves) == (16, 4) and (k == 256 or (target.is_hopper and not problem.is_grouped)),
                problem.a_quant and m > 4,
                m == 32 and target.is_hopper,
                n // SLAB_ROWS // problem.halves * ceil_div(m, FRAGMENT_TOKENS) > waves,
            )
            if any(pointless):
                continue
            config = Config(cls.name, m, n, k, waves, stages, prefetch_k=0 if problem.is_grouped else 1024)
            yield from cls.fullest(problem, config, target)

    @classmethod
    def fullest(cls, problem: KernelProblem, config: Config, target: Target) -> Iterator[Config]:
        """`config` with as many blocks as fit and leave each thread the registers that it needs, if any do."""
        registers = cls(problem, config, target)._needed_registers
        most = REGISTERS_PER_SM // (config.waves * WAVE_SIZE * registers) if registers <= _MOST_REGISTERS else 0
        fitting = (replace(config, blocks_per_sm=count) for count in range(min(most, 8), 0, -1))
        return itertools.islice((each for each in fitting if not cls(problem, each, target).fault()), 1)

    def tile_rules(self) -> list[Rule]:
        c, p = self.config, self.problem
        return [
            (c.m in (1, 2, 4, 8, 16, 32), "m to be a power of two up to 32"),
            (c.n % (SLAB_ROWS * p.halves) == 0, f"n to be a multiple of {SLAB_ROWS * p.halves}"),
            (
                c.k in (64, 128, 256) and (not p.a_quant or c.k >= p.a_quant.block[1]),
                "k of 64, 128 or 256, holding whole blocks of a_quant",
            ),
            (c.n <= 128 and self._fragments <= 16, "n of at most 128, and at most 2048 outputs"),
            (c.stages <= 8 and c.cluster == 1, "at most 8 stages, and no split or multicast"),
        ]

    @property
    def shared_bytes(self) -> int:
        c, p = self.config, self.problem
        runs = c.k // p.scale_run(c.k)
        ring = c.stages * (self.weight_bytes(c.n, c.k) + round_up(c.m * c.k * p.token_bytes, 128))
        scales = runs * p.row_scale_bytes * round_up(c.n, WAVE_SIZE)
        scales += p.has_token_scales * (runs if self._scales_tokens_by_run else 1) * WAVE_SIZE * 4
        converted = self._converts_tokens * (WAVE_SIZE * 4 + c.m * c.k * (1 if p.multiplies_int8 else 2))
        own = round_up(max(ring, self._fragments * FRAGMENT_BYTES) + scales + converted, 128)
        return c.waves * own + p.b.element.is_table * PAIR_TABLE_BYTES

    def policy_fields(self) -> Mapping[str, int | str]:
        c = self.config
        return {"waves": c.waves, "stages": c.stages, "blocks_per_sm": c.blocks_per_sm}

    def schedule(self, sizes: Sizes) -> Packed:
        m_tiles = ceil_div(sizes.m, self.config.m)
        return schedulers.balanced(m_tiles, ceil_div(self.blocks(sizes), m_tiles))

    def variants(self, sizes: Sizes, us: float) -> list[Config]:
        return self.prefetch_depths(sizes, us)

    def for_sizes(self, sizes: Sizes) -> Config:
        if self.problem.is_grouped:
            return self.config
        if not self.target.has_pdl:
            return replace(self.config, prefetch_k=0)
        depth = _PREFETCHED_BYTES // max(1, self.weight_bytes(sizes.n, 256)) * 256
        return replace(self.config, prefetch_k=min(max(depth, 512), 4096))

    def blocks(self, sizes: Sizes) -> int:
        if self.problem.is_grouped:
            return self.most_tiles(sizes)
        slabs = ceil_div(sizes.n, SLAB_ROWS * self.problem.halves)
        parts = min(round_up(ceil_div(sizes.n, self.config.n), self.target.multiprocessors), slabs)
        return ceil_div(sizes.m, self.config.m) * parts

    def estimate_us(self, sizes: Sizes) -> float:
        c = self.config
        idle_blocks = sizes.idle_rows / c.m * self.n_tiles(sizes)
        idle_us = _IDLE_BLOCK_US * idle_blocks / (self.target.multiprocessors * c.blocks_per_sm)
        return self.rates.estimate(self.work(sizes)) + idle_us

    @property
    def rates(self) -> DecodeRates:
        return rates_of(DecodeRates, self.name, self.target)

    def work(self, sizes: Sizes) -> DecodeWork:
        c, p, multiprocessors = self.config, self.problem, self.target.multiprocessors
        m_tiles = sizes.likely_m_tiles(c.m)
        per_sm = math.ceil((m_tiles * ceil_div(sizes.n, c.n) if p.is_grouped else self.blocks(sizes)) / multiprocessors)
        slabs, fragments = c.n // SLAB_ROWS, ceil_div(c.m, FRAGMENT_TOKENS)
        products = c.k / (32 if p.multiplies_int8 else 16)
        promoting = self._promotions * 4 * (1 + self._scales_tokens_by_run + p.multiplies_int8)
        rounds = max(1, per_sm / c.blocks_per_sm)
        return DecodeWork(
            blocks_per_sm=per_sm,
            rounds=rounds,
            last_round_gap=math.ceil(rounds) / rounds - 1,
            more_m_tiles=0 if p.is_grouped else math.log2(m_tiles),
            unused_slabs=0 if p.is_grouped else 1 - m_tiles * sizes.n / (self.blocks(sizes) * c.n),
            waves=c.waves,
            turns=ceil_div(sizes.k, c.k * c.waves),
            stages=c.stages,
            weight_instructions=slabs * (self._decoding * c.k / 128 + fragments * (products + promoting)),
            token_instructions=self._token_instructions,
            measured_chunks=self._measures_tokens * c.m * ceil_div(sizes.k, 8 * self.threads),
            measures=self._measures_tokens,
            turn_bytes=min(c.m, sizes.m / m_tiles) * c.k * p.token_bytes + self.weight_bytes(c.n, c.k),
            bytes_in_flight=min(per_sm, c.blocks_per_sm)
            * self.weight_bytes(c.n, min(sizes.k, c.waves * c.stages * c.k)),
            k_tiles=ceil_div(sizes.k, c.k),
            memory_bytes=self.memory_bytes(sizes),
            tensor_us=0
            if self.target.runs_on_hopper
            else self.tensor_us(m_tiles * fragments * FRAGMENT_TOKENS * sizes.n * sizes.k),
        )

    @property
    def _decoding(self) -> int:
        """As `decode_instructions`, where this pipeline has ways of its own."""
        p = self.problem
        element, is_bf16 = p.b.element, p.a == torch.bfloat16 and not p.a_quant
        if p.multiplies_int8:
            return (76 if element.is_squeezed else 36 if element.shares_bytes else 4) + 24 * p.b.has_zeros
        if element.is_squeezed or not element.shares_bytes:
            return self.decode_instructions(to_bf16=is_bf16)
        floats = 140 if p.b.has_fine_scales else 122 if is_bf16 else 90
        shuffled = 74 if element.is_integer else 110 if element.is_table else floats
        return shuffled + (0 if p.b_layout is Layout.shuffled else 24)

    @property
    def _token_instructions(self) -> float:
        """For one tile."""
        c, p = self.config, self.problem
        values, fragments = c.m * c.k / WAVE_SIZE, ceil_div(c.m, FRAGMENT_TOKENS)
        copying, reading = values * p.token_bytes / 8, fragments * c.k / (64 if p.multiplies_int8 else 32)
        if self._converts_tokens:
            quantizing = bool(p.a_quant) * (8 if p.multiplies_int8 else 5)
            # A block's scale takes exchanges and a division, whose waits count too.
            measuring = 70 * bool(p.a_quant) * self._scales_tokens_by_run
            return copying + reading + values * quantizing + math.ceil(values / 8) * (12 + measuring)
        if p.has_token_scales and not p.multiplies_int8:
            return copying + reading * (8 if p.b_layout is Layout.shuffled else 6)
        return copying + reading

    @property
    def _needed_registers(self) -> int:
        """Enough not to spill, from the assembler's reports."""
        c, p = self.config, self.problem
        runs, streams = self._promotions, ceil_div(c.n, WAVE_SIZE) * (1 + p.b.has_zeros) + p.has_token_scales
        if p.b.has_fine_scales:
            runs, streams = ceil_div(c.k, 128), c.n // SLAB_ROWS + 1
        if (c.n, runs) == (SLAB_ROWS, 1) and c.m <= 4 and c.stages * streams <= 4:
            return 64 if (p.b_layout, streams, c.waves) == (Layout.shuffled, 1, 16) else 80
        plain_reader = (p.b_layout is not Layout.shuffled) * 8
        return max(128, 64 + 8 * self._fragments + c.m + 3 * c.stages * runs * streams + plain_reader)

    @property
    def _scales_tokens_by_run(self) -> bool:
        return self.problem.token_block_k != WHOLE_AXIS

    @property
    def _measures_tokens(self) -> bool:
        """Whether each block first reads all of its tokens, for their scales."""
        return bool(self.problem.a_quant) and not self._scales_tokens_by_run

    @property
    def _converts_tokens(self) -> bool:
        """Into a tile of their own; see include/ck_bquant/gemm/decode/tokens.hpp."""
        p = self.problem
        return bool(p.a_quant) or (p.has_token_scales and not p.multiplies_int8 and self.config.m < FRAGMENT_TOKENS)

    @property
    def _promotions(self) -> int:
        """How often a tile's partial sums are scaled."""
        return 0 if self.problem.b.has_fine_scales else self.config.k // self.problem.scale_run(self.config.k)

    @property
    def _fragments(self) -> int:
        return self.config.n // SLAB_ROWS * ceil_div(self.config.m, FRAGMENT_TOKENS)
