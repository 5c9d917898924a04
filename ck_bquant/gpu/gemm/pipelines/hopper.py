"""The Hopper pipeline; see include/ck_bquant/gemm/hopper_pipeline.hpp."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Self

import torch

from ck_bquant.base.arithmetic import ceil_div, round_up
from ck_bquant.formats.descriptions import Quantized
from ck_bquant.formats.packing import LINE_BYTES
from ck_bquant.gpu.cxx_types import WHOLE_AXIS
from ck_bquant.gpu.gemm.config import Config, Route
from ck_bquant.gpu.gemm.operands import (
    LONGEST_INT32_RUN,
    ByteMatrix,
    KernelProblem,
    Layout,
    QuantizedType,
    Sizes,
    a_matrix,
    b_matrix,
    tries_whole_scales,
)
from ck_bquant.gpu.gemm.pipelines.base import (
    FRAGMENT_TOKENS,
    Pipeline,
    Rule,
    Scaling,
    is_tuned_fp8,
    is_tuned_int8,
    quantized_a,
    tuned_needs,
)
from ck_bquant.gpu.gemm.pipelines.hopper_costs import HopperRates, HopperWork
from ck_bquant.gpu.gemm.pipelines.hopper_layout import HopperLayout
from ck_bquant.gpu.gemm.pipelines.hopper_maps import after_maps, tensor_map, with_short_tile
from ck_bquant.gpu.gemm.pipelines.hopper_scaling import Overlap, folds_scales, sums_all_in_int32
from ck_bquant.gpu.gemm.rates import rates_of
from ck_bquant.gpu.gemm.shuffle import SLAB_ROWS
from ck_bquant.gpu.jit.launch import Launch, TensorMap
from ck_bquant.gpu.structs import Packed
from ck_bquant.gpu.target import Target
from ck_bquant.plan.operands import GemmOperands
from ck_bquant.plan.problem import Problem
from ck_bquant.plan.steps import Chain, Kind

_MOST_STAGES = 10
_NARROWEST_PART, _NARROWEST_INT8_PART = 40, 64
_CONVERSION_SHARE = 0.4
"""What converting an int32 sum adds to promoting it. It runs in another unit."""
_PREFETCH_K = 256
"""Asking L2 for more holds up the first stage."""
_WIDTHS = (8, 16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192, 208, 256)
_TILE_ALIGNMENT, _WIDEST_BOX_BYTES = 1024, 2048
_ROWS_AND_WAVES = ((64, 4), (128, 4), (128, 8), (192, 12), (256, 8))


class Hopper(Pipeline):
    name = "hopper"
    splits_fp32 = True

    @staticmethod
    def routes_for_a(problem: Problem) -> list[Route]:
        return [Route.wide, Route.swap] if quantized_a(problem) else []

    @classmethod
    def chain(cls, problem: Problem, route: Route) -> Chain:
        if Route.swap in route and _can_swap((chain := cls._with_a_rounded(problem, route)).problem):
            return swapped(chain if a_matrix(chain.problem) else chain.with_aligned_a())
        return super().chain(problem, route)

    @staticmethod
    def multiplies_codes(a: QuantizedType, b: QuantizedType) -> bool:
        fits = b.fits_int8 if is_tuned_int8(a) else is_tuned_fp8(a) and b.element.as_fp8 in ("e4m3", "e5m2")
        return fits and not b.has_short_runs

    @staticmethod
    def is_fast_on_codes(a: QuantizedType, b: QuantizedType) -> bool:
        """Each run of K stops the instruction, to scale its sums."""
        return Hopper.multiplies_codes(a, b) and (math.gcd(128, a.block_k, b.block_k) == 128 or folds_scales(a, b))

    @staticmethod
    def reads_a_in_place(problem: Problem) -> bool:
        # wgmma transposes 16-bit operands only, and a group may start between the 16-byte chunks of a column.
        types = KernelProblem.of(problem)
        # The columns of a few tokens are so short that tensor copies take longer than a copy to rows.
        takes_columns = types.token_bytes == 2 and not types.is_grouped and problem.m > 32
        return a_matrix(problem) is not None and (types.a_layout is Layout.along_k or takes_columns)

    @staticmethod
    def needs(problem: Problem, target: Target) -> list[Rule]:
        types = KernelProblem.of(problem)
        has_one_sum = sums_all_in_int32(types) or tries_whole_scales(types.a, types.b)
        return [
            (target.is_hopper, "an sm_90 GPU"),
            *tuned_needs(problem, takes_pair_scales=True),
            (not problem.a_quant, "a_quant to run apart"),
            (
                problem.k <= LONGEST_INT32_RUN or not has_one_sum,
                f"a K of at most {LONGEST_INT32_RUN} for one int32 sum",
            ),
        ]

    @classmethod
    def candidates(cls, problem: KernelProblem, target: Target, *, exhaustive: bool) -> Iterator[Config]:
        clusters = [*((split_k, 1) for split_k in (1, 2, 3, 4, 8)), (1, 2)]
        has_long_runs = problem.scale_run(128) == 128 or problem.has_pair_scales or folds_scales(problem.a, problem.b)
        prefetch_k = 0 if problem.is_grouped else _PREFETCH_K
        for m, (n, waves), (split_k, multicast), blocks in itertools.product(
            _WIDTHS, _ROWS_AND_WAVES, clusters, (1, 2)
        ):
            config = Config(cls.name, m, n, 128, waves, _MOST_STAGES, split_k, multicast, blocks, prefetch_k)
            pointless = (
                blocks > 1 and (m > (16 if n == 256 else 64) or waves > 8 or split_k > 2),
                split_k > 2 and (m > 128 or waves > 8 or problem.transposed),
                split_k > 4 and n > 64,
                multicast > 1 and m < 48,
                m == 112 and not problem.transposed,
                (n, waves) == (128, 4) and m > 128,
                problem.transposed and (m < 32 or n > 128 * waves // 8),
            )
            if any(pointless):
                continue
            light_bytes = 224 if problem.has_token_scales else 160
            # A light stage is over so soon that its barriers count.
            is_light = m * problem.token_bytes + problem.b.element.bytes_for(n) <= light_bytes
            is_light &= has_long_runs and split_k <= 2
            # Take the longest stages of which enough fit.
            fitted = (cls(problem, replace(config, k=k), target).fitted() for k in (256, 128, 64)[not is_light :])
            deep = (
                each.config
                for each in fitted
                if not each.fault() and each.config.stages >= (4 if each.config.k == 256 else 3) and each._is_promising
            )
            yield from itertools.islice(deep, 2 if exhaustive else 1)

    def fitted(self) -> Self:
        """With as many of its stages as shared memory has room for."""
        if self.shape_fault():
            return self
        c = self.config
        excess = self.shared_bytes - self.target.shared_bytes_per_block(c.blocks_per_sm)
        if excess <= 0:
            return self
        return replace(self, config=replace(c, stages=max(2, c.stages - ceil_div(excess, self.layout.stage_bytes))))

    def tile_rules(self) -> list[Rule]:
        c, p, layout = self.config, self.problem, self.layout
        narrowest = FRAGMENT_TOKENS if p.a_layout is Layout.along_k and c.multicast == 1 else 16
        shape_rules = [
            (c.m == narrowest or (c.m % 16 == 0 and c.m <= 256), f"m of {narrowest}, or a multiple of 16 up to 256"),
            (c.waves in (4, 8, 12, 16), "4, 8, 12 or 16 waves"),
            (c.n in (16 * c.waves, 32 * c.waves) and c.n <= 256, "n of 16 or 32 for each wave, up to 256"),
            (c.k in (64, 128, 256) and c.k * p.token_bytes >= 128, "k of 128 or 256, or 64 for 16-bit A"),
            (p.token_halves == 1 or c.m in (32, 64, 128, 256), "m of 32, 64, 128 or 256, for a gate under swap"),
            (2 <= c.stages <= 32, "2 to 32 stages"),
            (
                c.split_k <= 8 and c.multicast <= 2 and 1 in (c.split_k, c.multicast),
                "a split up to 8, or a multicast of 2",
            ),
            (c.cluster == 1 or not p.is_grouped, "no split or multicast for groups"),
            (c.cluster <= self.target.multiprocessors, "a multiprocessor for each block of a split or multicast"),
        ]
        if not all(holds for holds, _ in shape_rules):
            return shape_rules
        outputs = c.n // p.rows_per_output
        return [
            (self.weight_bytes(c.n // p.halves, c.k) % _TILE_ALIGNMENT == 0, "n x k codes to fill whole kilobytes"),
            (
                p.b_layout is not Layout.shuffled or self.weight_bytes(SLAB_ROWS, c.k) <= _WIDEST_BOX_BYTES,
                "a k of at most 128 for codes of over four bits",
            ),
            (
                p.b_layout is not Layout.shuffled_across or self.weight_bytes(SLAB_ROWS, c.n) <= _WIDEST_BOX_BYTES,
                "a smaller n for codes of over four bits that are read transposed",
            ),
            (layout.slabs >= p.halves, "n of 32 for each wave, for a gated activation"),
            (
                layout.part_tokens == c.m or p.a_layout is Layout.along_k or layout.part_tokens % 64 == 0,
                "an m that halves evenly",
            ),
            (
                not p.out_quant or (layout.stages_out and outputs % p.out_quant.block[1] == 0),
                "whole blocks of out_quant in a tile, and no split",
            ),
            (layout.fits_at_launch, "more registers than a thread starts with"),
            (layout.needed_registers <= layout.registers[1], "more registers than a thread has"),
        ]

    @cached_property
    def layout(self) -> HopperLayout:
        return HopperLayout(self.problem, self.config)

    @property
    def threads(self) -> int:
        return self.layout.threads

    def policy_fields(self) -> Mapping[str, int | str]:
        layout = self.layout
        loader, multiplier = layout.registers if layout.registers[1] > layout.launch_registers else (0, 0)
        return {
            **{
                name: getattr(self.config, name)
                for name in ("waves", "stages", "split_k", "multicast", "blocks_per_sm")
            },
            "scaling": f"Scaling::{layout.scaling}",
            "token_scaling": f"hopper::TokenScaling::{layout.token_scaling}",
            "scale_k": layout.scale_run,
            "band_rows": layout.band_rows,
            "band_tokens": layout.band_tokens,
            "weights_stay_shared": int(layout.weights_stay_shared),
            "normal_codes": int(self.problem.needs_normal_codes),
            "folds_scales": int(layout.folds_scales),
            "tries_whole_scales": int(layout.tries_whole_scales),
            "raises_scales": int(layout.raises_scales),
            "staged_out": int(layout.stages_out),
            "loader_registers": loader,
            "multiplier_registers": multiplier,
            "pass_tokens": layout.pass_tokens,
            "narrower_loops": sum(1 << width // FRAGMENT_TOKENS for width in layout.narrower_widths),
            "unrolled_stages": layout.unrolled_stages,
            "overlap": f"hopper::Overlap::{layout.overlap}",
        }

    @property
    def shared_bytes(self) -> int:
        return self.config.stages * self.layout.stage_bytes + self.layout.fixed_bytes

    def blocks(self, sizes: Sizes) -> int:
        c = self.config
        if c.split_k > 1:
            return self.most_tiles(sizes)
        return min(self.most_tiles(sizes), round_up(self.target.multiprocessors * c.blocks_per_sm, c.cluster))

    def estimate_us(self, sizes: Sizes) -> float:
        return self.rates.estimate(self.work(sizes))

    @property
    def rates(self) -> HopperRates:
        return rates_of(HopperRates, self.name, self.target)

    def work(self, sizes: Sizes) -> HopperWork:
        c, p, layout = self.config, self.problem, self.layout
        tiles = sizes.likely_m_tiles(c.m) * self.n_tiles(sizes) * c.cluster
        # Clusters stay within a group of 16 or 18 multiprocessors, so those of three or more leave some out.
        usable_share = {1: 1, 2: 1, 3: 0.89}.get(c.cluster, 0.91)
        usable = max(1, self.target.multiprocessors * usable_share // c.cluster) * c.cluster
        per_sm = math.ceil(tiles / usable) if sizes.groups == 1 else max(1, tiles / usable + 0.5)
        outputs, sums = c.m * c.n / p.rows_per_output, layout.slabs * c.m / 2
        # A group's tile narrows by 16 where it can, which is about half of the time if its rows come that near.
        spare_rows = c.m - sizes.m / sizes.likely_m_tiles(c.m) if p.is_grouped else 0
        used = 1 - min(16, spare_rows / 2) / c.m * bool(layout.narrower_m)
        promotions = (layout.has_partial_sums and not layout.tries_whole_scales) * 128 / layout.promoted_run
        converts = p.multiplies_int8 and layout.overlap is not Overlap.promotion
        return HopperWork(
            depth=ceil_div(ceil_div(sizes.k, c.k), c.split_k) * c.k / 128,
            tiles_per_sm=per_sm,
            mean_tiles_per_sm=tiles / self.target.multiprocessors,
            rounds=math.ceil(per_sm / c.blocks_per_sm),
            warpgroups=layout.warpgroups,
            mma_cycles=layout.slabs
            * max(c.m * used, 32)
            * (2 * p.token_bytes + layout.has_terms * 64 / layout.scale_run),
            decode_instructions=self._decode_instructions,
            scale_instructions=promotions * (1 + converts * _CONVERSION_SHARE) * sums * used,
            waits=promotions * layout.passes,
            gathered_scales=layout.scale_streams * (1 + 2 * layout.has_terms) * 128 / layout.gathered_run,
            token_scales=bool(layout.bands) * sums / 2 * used * 128 / layout.scale_run,
            stages=128 / c.k,
            stages_in_flight=c.stages - 1,
            tile_bytes=c.m * 128 * p.token_bytes / c.multicast + self.weight_bytes(c.n, 128),
            requested_lines=self._requested_lines(sizes),
            received_bytes=c.m * 128 * p.token_bytes + self.weight_bytes(c.n, 128),
            staged_outputs=outputs * layout.stages_out,
            direct_outputs=outputs * (not layout.stages_out) / c.split_k,
            split_outputs=c.m * c.n * (c.split_k - 1) / c.split_k,
            multicasts=(c.multicast - 1) * (not layout.weights_stay_shared),
            uneven_cluster=c.cluster > 2,
            memory_bytes=self.memory_bytes(sizes),
        )

    def variants(self, sizes: Sizes, us: float) -> list[Config]:
        return self.rasters(sizes) + self.prefetch_depths(sizes, us)

    def launch(self, problem: Problem, operands: GemmOperands, schedule: Packed) -> Launch:
        return replace(super().launch(problem, operands, schedule), maps=self._tensor_maps(problem))

    def joined(self, gemm: Packed, schedule: Packed) -> Packed:
        return after_maps(gemm, schedule)

    def _tensor_maps(self, problem: Problem) -> tuple[TensorMap, ...]:
        c, p, layout = self.config, self.problem, self.layout
        a, b = a_matrix(problem), b_matrix(problem.b)
        assert a is not None
        assert b is not None
        rows, width = (c.m, c.k) if p.a_layout is Layout.along_k else (c.k, c.m)
        tokens = tensor_map("a", a, p.token_bytes, rows // max(c.multicast, p.token_halves), width * p.token_bytes)
        has_short_tile = p.a_layout is Layout.along_k and not p.is_grouped and p.token_halves == 1
        maps = with_short_tile(tokens, a.rows, rows) if has_short_tile else [tokens]
        half = c.n // p.halves
        if p.b_layout is Layout.across_k:
            maps.append(tensor_map("b", b, 1, c.k, self.weight_bytes(1, half)))
        elif p.b_layout is Layout.shuffled_across:
            maps.append(tensor_map("b", b, 8, c.k // SLAB_ROWS, self.weight_bytes(SLAB_ROWS, half), swizzled=False))
        else:
            rows, item = (half // SLAB_ROWS, 8) if p.b_layout is Layout.shuffled else (half, 1)
            weights = tensor_map("b", b, item, rows, self.weight_bytes(half // rows, c.k), swizzled=item == 1)
            maps += with_short_tile(weights, b.rows // p.halves, rows)
        if layout.stages_out and not p.out_quant:
            rows, width = problem.n if p.transposed else problem.m, problem.out_columns
            out = ByteMatrix(rows, width * 2, max(problem.out.strides[0], width) * 2)
            if p.is_grouped:  # see StagedWriter
                out = replace(out, rows=c.m, matrices=max(1, rows - c.m + 1), matrix_pitch=out.pitch)
            rows, width = (c.n // layout.warpgroups, c.m) if p.transposed else (c.m, c.n // layout.warpgroups)
            width //= p.rows_per_output
            maps.append(tensor_map("out", out, 2, rows, width * 2))
        return tuple(maps)

    def _requested_lines(self, sizes: Sizes) -> float:
        """For 128 of K. A tensor copy asks for each row of its box apart, and twice where one straddles two lines."""
        c, p = self.config, self.problem

        def lines(layout: Layout, rows: int, item_bytes: float, pitch: int) -> float:
            if layout is Layout.across_k:
                return 128 * math.ceil(rows * item_bytes / LINE_BYTES)
            if layout in (Layout.shuffled, Layout.shuffled_across):
                return rows * 128 * item_bytes / LINE_BYTES
            return rows * math.ceil(c.k * item_bytes / LINE_BYTES) * 128 / c.k * (1 + (pitch % LINE_BYTES != 0))

        # Preshuffled weights have padded rows.
        a_pitch, b_pitch = (0, sizes.k) if p.transposed else (sizes.k * p.token_bytes, 0)
        tokens = lines(p.a_layout, c.m, p.token_bytes, a_pitch)
        return tokens / c.multicast + lines(p.b_layout, c.n, self.weight_bytes(1, c.k) / c.k, b_pitch)

    @property
    def _is_promising(self) -> bool:
        narrowest = _NARROWEST_INT8_PART if self.problem.multiplies_int8 else _NARROWEST_PART
        has_wide_parts = self.layout.part_tokens >= min(self.config.m, narrowest) or self.layout.tries_whole_scales
        return self.layout.has_room and has_wide_parts

    @cached_property
    def _decode_instructions(self) -> int:
        """For 128 of K, from the assembler's listings. A lane must pick its pairs out of plain bytes."""
        p, layout = self.problem, self.layout
        if p.has_token_scales:
            widening = 116 if layout.folds_scales else 84 + 72 * p.needs_normal_codes
            if p.multiplies_int8:
                widening = 60 + 16 * (p.b.has_zeros or layout.tries_whole_scales) + 32 * p.b.element.is_squeezed
            return layout.slabs * (widening if p.b.element.shares_bytes else 0 if layout.weights_stay_shared else 8)
        picking = 40 * (not p.b.element.shares_bytes)
        scales_apart = layout.scaling is Scaling.weights and not (p.b.has_fine_scales or layout.raises_scales)
        scaling = scales_apart * (32 if layout.has_narrow_scales else 64)
        if layout.scaling is Scaling.pairs:
            scaling = 8 + 32 * layout.pair_scale_words
        decoding = 100 if layout.looks_up else self.decode_instructions(to_bf16=p.a == torch.bfloat16)
        return layout.slabs * (decoding + picking + scaling)


def swapped(chain: Chain) -> Chain:
    """The kernel's arguments swap the addresses of two quantized operands, so the tensors stay as they are."""
    p = chain.problem
    assert isinstance(p.a, Quantized)
    inner = replace(p, m=p.n, a=p.b.transposed, b=p.a.transposed, transposed=True)
    return chain.then(Kind.own, inner, "A and B trade places", 0)


def _can_swap(problem: Problem) -> bool:
    types = KernelProblem.of(problem)
    is_interleaved = problem.activation and problem.activation.gate == "interleaved"
    is_plain = not (problem.offsets or is_interleaved or problem.out_quant) and types.aligned_out_rows
    can_be_tokens = is_tuned_fp8(types.b) or is_tuned_int8(types.b)
    weights_fit = can_be_tokens and types.b_layout is Layout.along_k and b_matrix(problem.b) is not None
    has_few_scales = types.b.block_rows % 32 == 0 or types.b.block_k == WHOLE_AXIS
    return (
        isinstance(problem.a, Quantized) and is_plain and weights_fit and has_few_scales and not problem.b.outer_scales
    )
