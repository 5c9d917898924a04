"""The multistage pipeline; see include/ck_bquant/gemm/multistage_pipeline.hpp."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import torch

from ck_bquant.base.arithmetic import ceil_div, round_up
from ck_bquant.formats.descriptions import Array
from ck_bquant.formats.packing import ALIGNMENT
from ck_bquant.gpu.gemm import schedulers
from ck_bquant.gpu.gemm.arguments import gemm_arguments
from ck_bquant.gpu.gemm.config import Config, Route
from ck_bquant.gpu.gemm.instance import Parts, gemm_instance
from ck_bquant.gpu.gemm.operands import KernelProblem, Layout, QuantizedType, Sizes
from ck_bquant.gpu.gemm.pipelines.base import (
    FRAGMENT_TOKENS,
    Pipeline,
    Rule,
    Scaling,
    chunks_of_a_need,
    has_rows_of_a,
    is_tuned_fp8,
    is_tuned_int8,
    quantized_a,
    tuned_needs,
)
from ck_bquant.gpu.gemm.pipelines.multistage_costs import MultistageRates, MultistageWork
from ck_bquant.gpu.gemm.pipelines.multistage_layout import MultistageLayout
from ck_bquant.gpu.gemm.pipelines.multistage_tiles import FOR_INT32_SUMS, ON_AMD, ON_NVIDIA
from ck_bquant.gpu.gemm.rates import rates_of
from ck_bquant.gpu.gemm.shuffle import UNIT_K
from ck_bquant.gpu.jit.launch import Instance, Launch
from ck_bquant.gpu.target import Target
from ck_bquant.plan.backend import output_of
from ck_bquant.plan.launches import Buffer, Plan
from ck_bquant.plan.operands import GemmOperands
from ck_bquant.plan.problem import Problem
from ck_bquant.plan.steps import Chain

_SPLITS = (1, 2, 4, 16)
_SUM_WAVES = 8


class Multistage(Pipeline):
    name = "multistage"
    dense_scheduler = "StreamScheduler"
    arranges_waves = True
    splits_fp32 = True

    @staticmethod
    def is_offered(target: Target) -> bool:
        return not target.is_hopper

    @staticmethod
    def routes_for_a(problem: Problem) -> list[Route]:
        return [Route.wide] * (quantized_a(problem) is not None)

    @staticmethod
    def multiplies_codes(a: QuantizedType, b: QuantizedType) -> bool:
        return (is_tuned_fp8(a) or is_tuned_int8(a)) and not b.has_short_runs

    @staticmethod
    def reads_a_in_place(problem: Problem) -> bool:
        return has_rows_of_a(problem)

    @staticmethod
    def needs(problem: Problem, target: Target) -> list[Rule]:
        types, b = KernelProblem.of(problem), problem.b
        if types.b_layout is Layout.across_k:
            has_order = not (target.is_amd or b.element.shares_bytes) and b.element.fills(problem.n, ALIGNMENT)
        else:
            has_order = types.b_layout is not Layout.along_k or b.element.fills(problem.k, ALIGNMENT)
        return [
            *tuned_needs(problem, takes_pair_scales=types.b_layout is not Layout.along_k),
            (has_order, "B in whole 16-byte chunks along K, or preshuffled, or on NVIDIA's GPUs in bytes along N"),
            chunks_of_a_need(problem),
            (not problem.a_quant and not problem.out_quant, "quantization to run apart"),
        ]

    @classmethod
    def candidates(cls, problem: KernelProblem, target: Target, *, exhaustive: bool) -> Iterator[Config]:
        families, stages = (ON_AMD, 2) if target.is_amd else (ON_NVIDIA, 4)
        if problem.multiplies_int8 and problem.scale_run(256) == 256 and not target.is_amd:
            families, stages = FOR_INT32_SUMS + families, 5  # these win a tie
        splits = (1,) if problem.is_grouped else _SPLITS
        for n, k, waves, waves_k, blocks, tokens, waves_m in families:
            for m in tokens:
                config = Config(
                    cls.name, m, n, k, waves, stages, blocks_per_sm=blocks, waves_m=waves_m, waves_k=waves_k
                )
                pipeline = cls(problem, config, target).fitted()
                if not pipeline.fault() and pipeline.layout.fits_registers:
                    yield from (replace(pipeline.config, split_k=split) for split in splits)

    def fitted(self) -> Self:
        if self.shape_fault():
            return self
        room = (
            self.target.shared_bytes_per_block(self.config.blocks_per_sm) - self.layout.final_scale_bytes
        ) // self.layout.stage_bytes
        return replace(self, config=replace(self.config, stages=max(2, min(self.config.stages, room))))

    def tile_rules(self) -> list[Rule]:
        c, p = self.config, self.problem
        rows, tokens = self.layout.atom
        return [
            (
                c.waves_k in (1, 2, 4, 8) and c.waves % (c.waves_m * c.waves_k) == 0,
                "wk of 1, 2, 4 or 8, and wm x wk to divide w",
            ),
            (c.k in (64, 128, 256, 512) and c.k >= UNIT_K * c.waves_k, "k of 64, 128, 256 or 512, and 64 for each wk"),
            (c.m % (tokens * c.waves_m) == 0, f"a multiple of {tokens} of m for each wave"),
            (
                c.n * c.waves_m * c.waves_k % (rows * p.halves * c.waves) == 0,
                f"a multiple of {rows * p.halves} of n for each wave",
            ),
            (p.b_layout is not Layout.shuffled_across or c.n % UNIT_K == 0, f"n to be a multiple of {UNIT_K}"),
            (2 <= c.stages <= 8 and c.multicast == 1, "2 to 8 stages, and no multicast"),
            (c.split_k == 1 or not p.is_grouped, "no split for groups"),
            (self.layout.sum_registers <= 192, "at most 192 sums for each thread"),
        ]

    @cached_property
    def layout(self) -> MultistageLayout:
        return MultistageLayout(self.problem, self.config, self.target)

    @property
    def shared_bytes(self) -> int:
        return self.layout.shared_bytes

    def policy_fields(self) -> Mapping[str, int | str]:
        c = self.config
        return {
            **{name: getattr(c, name) for name in ("waves", "waves_m", "waves_k", "stages", "blocks_per_sm")},
            "scaling": f"Scaling::{self.layout.scaling}",
            "takes_shortcut": int(self.layout.takes_shortcut),
            "multiplies_bytes": int(self.layout.multiplies_bytes),
            "normal_codes": int(self.problem.needs_normal_codes and not self.target.is_amd),
            "long_turns": int(self.layout.has_long_turns),
            "fenced_turns": self.layout.fenced_turns,
            "staged_out": int(self.layout.stages_out),
        }

    @property
    def instance(self) -> Instance:
        """One kernel serves every split."""
        return self._unsplit.instance if self.config.split_k > 1 else super().instance

    def variants(self, sizes: Sizes, us: float) -> list[Config]:
        return self.rasters(sizes)

    def blocks(self, sizes: Sizes) -> int:
        if self.problem.is_grouped:
            return min(self.most_tiles(sizes), self._resident_blocks)
        stream = self._stream(sizes)
        # If blocks looped, those with a tile more than the others could all be on the same multiprocessors.
        most = self._resident_blocks if self.config.blocks_per_sm == 1 else self.target.most_threads // self.threads
        return min(stream.whole_tiles + stream.shares, most)

    def append(self, chain: Chain, plan: Plan, operands: GemmOperands) -> Buffer[Any]:
        c, problem, sizes = self.config, chain.problem, Sizes.of(chain.problem)
        out = output_of(plan, problem, operands)
        gemm = gemm_arguments(problem, replace(operands, out=out), self.problem.halves, c.prefetch_k)
        kernels = [(self.instance, self.blocks(sizes))]
        if operands.offsets:
            schedule = schedulers.grouped(operands.offsets, problem)
        else:
            stream, parts = self._stream(sizes), None
            if stream.shares:
                parts = plan.allocate("parts", Array.row_major((stream.parts, c.m * c.n), torch.float32))
                atoms = c.m * c.n // (math.prod(self.layout.atom) * self.problem.halves)
                kernels.append((self._unsplit._sum_instance, stream.shared_tiles * ceil_div(atoms, _SUM_WAVES)))
            schedule = stream.packed(c.raster, parts)
        for instance, blocks in kernels:
            plan.launches.append(
                Launch.of(instance, blocks, self.joined(gemm, schedule), spreads=instance.shared_bytes > 0)
            )
        return out

    def estimate_us(self, sizes: Sizes) -> float:
        return self.rates.estimate(self.work(sizes))

    @property
    def rates(self) -> MultistageRates:
        return rates_of(MultistageRates, self.name, self.target)

    def work(self, sizes: Sizes) -> MultistageWork:
        c, p, multiprocessors = self.config, self.problem, self.target.multiprocessors
        tile_depth, parts = ceil_div(sizes.k, c.k), 0
        if p.is_grouped:
            pieces = float(math.ceil(sizes.likely_m_tiles(c.m) * self.n_tiles(sizes) / multiprocessors))
            depth, blocks = pieces * tile_depth, min(pieces, c.blocks_per_sm)
        else:
            stream = self._stream(sizes)
            tiles, shares = (ceil_div(count, multiprocessors) for count in (stream.whole_tiles, stream.shares))
            straddles = tile_depth % stream.share_depth > 0
            depth, pieces = tiles * tile_depth + shares * stream.share_depth, tiles + shares * (1 + straddles)
            blocks, parts = min(tiles + shares, c.blocks_per_sm), stream.shares + straddles * stream.shared_tiles
        weights, token_bytes = c.n * c.k * c.waves_m, c.m * c.k * self.layout.token_bytes
        runs = c.k // p.scale_run(self.layout.wave_k) * self.layout.holds_partial_sums
        has_short_rows = p.b_layout is Layout.along_k and self.weight_bytes(1, self.layout.wave_k) < 128
        return MultistageWork(
            depth=depth,
            pieces=pieces,
            blocks=blocks,
            waves=c.waves,
            stages=c.stages,
            products=c.m * c.n * c.k / 2048 / (1 + self.layout.multiplies_bytes),
            decode_instructions=weights / 64 * self._pair_instructions,
            scale_instructions=c.m * c.n / 32 * runs * (1 + self.layout.scales_tokens_by_runs + p.multiplies_int8),
            stage_bytes=token_bytes + self.weight_bytes(c.n, c.k),
            short_row_bytes=self.weight_bytes(c.n, c.k) * has_short_rows,
            outputs=c.m * c.n,
            rank_sums=(c.waves_k - 1) * c.m * c.n,
            is_split=parts > 0,
            part_bytes=parts * min(c.m, round_up(sizes.m, FRAGMENT_TOKENS)) * c.n * 4,
            memory_bytes=self.memory_bytes(sizes),
            tensor_us=self.tensor_us(depth * multiprocessors * c.m * c.n * c.k / (1 + self.layout.multiplies_bytes)),
        )

    @property
    def _pair_instructions(self) -> float:
        """For decoding two weights, from the assembler's listings."""
        p = self.problem
        if self.layout.multiplies_bytes:
            return p.b.element.shares_bytes * (1.25 + self.layout.takes_shortcut if p.multiplies_int8 else 2.5)
        is_bf16 = p.a == torch.bfloat16
        scaling = (self.layout.scaling in (Scaling.weights, Scaling.pairs) and not p.b.has_fine_scales) * (
            2 - self.layout.has_narrow_scales
        )
        shortcut = self.layout.takes_shortcut * (-1 if is_bf16 else 1)
        return self.decode_instructions(to_bf16=is_bf16) / 32 + scaling + shortcut

    def _stream(self, sizes: Sizes) -> schedulers.Stream:
        c = self.config
        tiles = ceil_div(sizes.m, c.m), self.n_tiles(sizes)
        return schedulers.Stream.of(*tiles, ceil_div(sizes.k, c.k), c.split_k, self._resident_blocks)

    @property
    def _unsplit(self) -> Self:
        return replace(self, config=replace(self.config, split_k=1))

    @property
    def _sum_instance(self) -> Instance:
        threads = _SUM_WAVES * self.target.wave_size
        parts = Parts(self.headers, self.policy_fields(), self.scheduler, self.epilogue, threads, 0, role="sum")
        return gemm_instance(self.problem, self.config, parts)

    @property
    def _resident_blocks(self) -> int:
        return self.target.multiprocessors * self.config.blocks_per_sm
