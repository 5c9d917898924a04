"""The Hopper pipeline; see include/ck_bquant/gemm/hopper_pipeline.hpp."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import torch

from ck_bquant.gpu.arguments import OPERANDS, TENSOR_MAP_BYTES
from ck_bquant.gpu.config import Config
from ck_bquant.gpu.launch import TensorMap
from ck_bquant.gpu.operands import WHOLE_AXIS, ByteMatrix, KernelProblem, Layout, QuantizedType, a_matrix, b_matrix
from ck_bquant.gpu.pipelines.base import (
    FRAGMENT_BYTES,
    FRAGMENT_TOKENS,
    REGISTERS_PER_SM,
    Pipeline,
    Rule,
    Sizes,
    is_tuned_fp8,
    tuned_needs,
)
from ck_bquant.gpu.pipelines.costs import HOPPER_RATES, HopperWork
from ck_bquant.gpu.shuffle import SLAB_ROWS
from ck_bquant.gpu.target import WAVE_SIZE, Target
from ck_bquant.packing import ceil_div, round_up
from ck_bquant.problem import Problem

_GROUP_WAVES = 4
_LONGEST_FP8_RUN = 128
_MOST_PASS_TOKENS = 128
_SCALE_THREADS = 64
_MOST_STAGES = 10
_WIDTHS = (8, 16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 208, 256)
_GROUPED_BOX_ROWS = 16
_ROWS_AND_WAVES = ((64, 4), (128, 4), (128, 8), (192, 12), (256, 8), (256, 16))


class Hopper(Pipeline):
    name = "hopper"

    @staticmethod
    def multiplies_fp8(a: QuantizedType, b: QuantizedType) -> bool:
        return is_tuned_fp8(a) and (b.element.bits == 4 or b.element.name in ("e4m3", "e5m2"))

    @staticmethod
    def reads_a_in_place(problem: Problem) -> bool:
        # wgmma transposes 16-bit operands only, and a group may start between the 16-byte chunks of a column.
        types = KernelProblem.of(problem)
        takes_columns = types.token_bytes == 2 and not types.is_grouped
        return a_matrix(problem) is not None and (types.a_layout is Layout.along_k or takes_columns)

    @staticmethod
    def needs(problem: Problem, target: Target) -> list[Rule]:
        return [
            (target.is_hopper, "an sm_90 GPU"),
            *tuned_needs(problem),
            (not problem.a_quant, "a_quant to run apart"),
        ]

    @classmethod
    def candidates(cls, problem: KernelProblem, target: Target, *, exhaustive: bool) -> Iterator[Config]:
        is_fp8 = problem.has_token_scales
        clusters = [*((split_k, 1) for split_k in (1, 2, 3, 4, 8)), (1, 2)]
        prefetch_k = 0 if problem.is_grouped or problem.transposed else 512
        for m, (n, waves), (split_k, multicast), blocks in itertools.product(
            _WIDTHS, _ROWS_AND_WAVES, clusters, (1, 2)
        ):
            config = Config(cls.name, m, n, 128, waves, 2, split_k, multicast, blocks, prefetch_k)
            pointless = (
                blocks > 1 and (m > 64 or waves > 8 or config.split_k > 2),
                config.split_k > 2 and (m > 128 or waves > 8 or problem.transposed),
                config.split_k > 4 and n > 64,
                config.multicast > 1 and m < 48,
                problem.transposed and (m < 32 or n > 128 * waves // 8),
            )
            if any(pointless):
                continue
            # Longer stages mean fewer barriers, so take the longest of which enough fit.
            is_light = m * problem.token_bytes + n * problem.b.element.bits // 8 <= (224 if is_fp8 else 160)
            stages = (
                cls(problem, replace(config, k=k), target)._with_most_stages() for k in (256, 128, 64)[not is_light :]
            )
            deep = (
                each
                for each in stages
                if each.stages >= (4 if each.k == 256 else 3) and cls(problem, each, target)._has_room
            )
            yield from itertools.islice(deep, 2 if exhaustive else 1)

    def tile_rules(self) -> list[Rule]:
        c, p = self.config, self.problem
        narrowest = FRAGMENT_TOKENS if p.a_layout is Layout.along_k and c.multicast == 1 else 16
        shape_rules = [
            (c.m == narrowest or (c.m % 16 == 0 and c.m <= 256), f"m of {narrowest}, or a multiple of 16 up to 256"),
            (c.waves in (4, 8, 12, 16), "4, 8, 12 or 16 waves"),
            (c.n in (16 * c.waves, 32 * c.waves) and c.n <= 256, "n of 16 or 32 for each wave, up to 256"),
            (c.k in (64, 128, 256) and c.k * p.token_bytes >= 128, "k of 128 or 256, or 64 for 16-bit A"),
            (2 <= c.stages <= 32, "2 to 32 stages"),
            (
                c.cluster == c.split_k <= 8 or (c.cluster, c.split_k) == (2, 1),
                "a split up to 8, or a multicast of 2",
            ),
            (c.cluster == 1 or not p.is_grouped, "no split or multicast for groups"),
        ]
        if not all(holds for holds, _ in shape_rules):
            return shape_rules
        halved = self._has_partial_sums and c.m > _MOST_PASS_TOKENS
        outputs = c.n // p.rows_per_output
        return [
            (self._slabs >= p.halves, "n of 32 for each wave, for a gated activation"),
            (not halved or c.m % (32 if p.a_layout is Layout.along_k else 128) == 0, "an m that halves evenly"),
            (
                not p.out_quant or (self._stages_out and outputs % p.out_quant.block[1] == 0),
                "whole blocks of out_quant in a tile, and no split",
            ),
            # The assembler wants one wgmma to fit the registers that a thread starts with.
            (c.m // (4 if halved else 2) + 32 <= self._launch_registers, "more registers than a thread starts with"),
            (self._needed_registers <= self._registers[1], "more registers than a thread has"),
        ]

    @property
    def threads(self) -> int:
        return (self.config.waves + _GROUP_WAVES) * WAVE_SIZE

    def policy_fields(self) -> dict[str, int]:
        loader, multiplier = self._registers if self._registers[1] > self._launch_registers else (0, 0)
        return {"staged_out": int(self._stages_out), "loader_registers": loader, "multiplier_registers": multiplier}

    @property
    def shared_bytes(self) -> int:
        return self.config.stages * self._stage_bytes + self._fixed_bytes

    def blocks(self, sizes: Sizes) -> int:
        c = self.config
        if c.split_k > 1:
            return self.most_tiles(sizes)
        return min(self.most_tiles(sizes), round_up(self.target.multiprocessors * c.blocks_per_sm, c.cluster))

    def estimate_us(self, sizes: Sizes) -> float:
        return HOPPER_RATES.estimate(self.work(sizes))

    def work(self, sizes: Sizes) -> HopperWork:
        c, p = self.config, self.problem
        tiles = sizes.likely_m_tiles(c.m) * ceil_div(sizes.n, c.n * c.multicast) * c.cluster
        # Clusters stay within a group of 16 or 18 multiprocessors, so those of three or more leave some out.
        usable = (
            max(
                1,
                self.target.multiprocessors * (1 if c.cluster <= 2 else 0.89 if c.cluster == 3 else 0.91) // c.cluster,
            )
            * c.cluster
        )
        per_sm = math.ceil(tiles / usable) if sizes.groups == 1 else max(1, tiles / usable + 0.5)
        outputs = c.m * c.n / p.rows_per_output
        # A group's tile narrows by 16 where it can, which is about half of the time if its rows come that near.
        spare_rows = c.m - sizes.m / sizes.likely_m_tiles(c.m) if p.is_grouped else 0
        used = 1 - min(16, spare_rows / 2) / c.m
        return HopperWork(
            depth=ceil_div(ceil_div(sizes.k, c.k), c.split_k) * c.k / 128,
            tiles_per_sm=per_sm,
            mean_tiles_per_sm=tiles / self.target.multiprocessors,
            rounds=math.ceil(per_sm / c.blocks_per_sm),
            groups=self._groups,
            mma_cycles=self._slabs * max(c.m * used, 32) * 2 * p.token_bytes,
            decode_instructions=self._decode_instructions,
            scale_instructions=self._scale_instructions * used,
            waits=self._has_partial_sums * ceil_div(self._slabs * c.m, _MOST_PASS_TOKENS) * 128 / self._scale_run,
            token_scales=self._token_scale_loads * used,
            stages=128 / c.k,
            stages_in_flight=c.stages - 1,
            tile_bytes=c.m * 128 * p.token_bytes / c.multicast + self.weight_bytes(c.n, 128),
            staged_outputs=outputs * self._stages_out,
            direct_outputs=outputs * (not self._stages_out) / c.split_k,
            split_outputs=c.m * c.n * (c.split_k - 1) / c.split_k,
            cluster=c.cluster,
            uneven_cluster=c.cluster > 2,
            overlaps_launch=per_sm < c.blocks_per_sm,
            memory_bytes=self.memory_bytes(sizes),
        )

    def tensor_maps(self, problem: Problem) -> tuple[TensorMap, ...]:
        c, p = self.config, self.problem
        a, b = a_matrix(problem), b_matrix(problem.b)
        assert a is not None
        assert b is not None
        rows, width = (c.m, c.k) if p.a_layout is Layout.along_k else (c.k, c.m)
        maps = [_tensor_map(0, "a", a, p.token_bytes, rows // c.multicast, width * p.token_bytes)]
        half = c.n // p.halves
        if p.b_layout is Layout.shuffled:
            maps.append(_tensor_map(1, "b", b, 8, half // SLAB_ROWS, self.weight_bytes(SLAB_ROWS, c.k), swizzled=False))
        else:
            rows, width = (half, c.k) if p.b_layout is Layout.along_k else (c.k, half)
            maps.append(_tensor_map(1, "b", b, 1, rows, self.weight_bytes(1, width)))
        if self._stages_out and not p.out_quant:
            rows, width = (problem.n, problem.m) if p.transposed else (problem.m, problem.out_columns)
            out = ByteMatrix(rows, width * 2, max(problem.out.strides[0], width) * 2)
            rows, width = (c.m, c.n // p.rows_per_output // self._groups)[:: -1 if p.transposed else 1]
            maps.append(_tensor_map(2, "out", out, 2, _GROUPED_BOX_ROWS if p.is_grouped else rows, width * 2))
        return tuple(maps)

    def _with_most_stages(self) -> Config:
        if self.fault():
            return self.config
        room = self.target.shared_bytes_per_block(self.config.blocks_per_sm) - self._fixed_bytes
        return replace(self.config, stages=min(_MOST_STAGES, room // self._stage_bytes))

    @property
    def _groups(self) -> int:
        return self.config.waves // _GROUP_WAVES

    @property
    def _slabs(self) -> int:
        """Of each wave."""
        return self.config.n // SLAB_ROWS // self.config.waves

    @property
    def _stages_out(self) -> bool:
        """For a narrow tile the extra barriers cost more than the wide stores save."""
        c, p = self.config, self.problem
        return (
            p.aligned_out_rows
            and p.out_dtype.itemsize == 2
            and c.split_k == 1
            and (c.m >= (32 if p.transposed else 48) or bool(p.out_quant))
        )

    @cached_property
    def _scale_run(self) -> int:
        p = self.problem
        return p.scale_run(min(self.config.k, _LONGEST_FP8_RUN) if p.has_token_scales else self.config.k)

    @cached_property
    def _has_partial_sums(self) -> bool:
        """As MainLoop::scaling decides."""
        p = self.problem
        scales_weights = p.a == torch.bfloat16 and 2 * self.config.m > self._scale_run
        return p.has_token_scales or not (p.b.block_k == WHOLE_AXIS or scales_weights)

    @cached_property
    def _band_tokens(self) -> int:
        """As Ring::band_tokens: how many tokens the kernel gives one scale."""
        a = self.problem.a
        if not isinstance(a, QuantizedType) or (self.problem.is_grouped and a.block_rows != WHOLE_AXIS):
            return 1
        band = math.gcd(self.config.m, a.block_rows)
        return band if band >= 16 else 1

    @cached_property
    def _bands(self) -> int:
        """As Ring::has_bands decides: how many scales B has in a tile if they go into the tokens' scales, else 0."""
        c, p = self.config, self.problem
        band_rows = math.gcd(c.n // p.halves, 128, p.b.block_rows)
        per_run = isinstance(p.a, QuantizedType) and p.a.block_k != WHOLE_AXIS
        return c.n // band_rows if per_run and self._band_tokens == 1 and band_rows >= 64 and not p.b.has_zeros else 0

    @cached_property
    def _decode_instructions(self) -> int:
        p = self.problem
        if p.has_token_scales:
            return self._slabs * (84 if p.b.element.bits == 4 else 4)
        scales_weights = not self._has_partial_sums and p.b.block_k != WHOLE_AXIS
        return self._slabs * (
            self.decode_instructions(to_bf16=p.a == torch.bfloat16) + scales_weights * 8 * p.b.element.bits
        )

    @cached_property
    def _scale_instructions(self) -> float:
        a = self.problem.a
        has_two_factors = (
            isinstance(a, QuantizedType) and a.block_k != WHOLE_AXIS and not self._bands and self._band_tokens == 1
        )
        return self._has_partial_sums * (1 + has_two_factors) * self._slabs * self.config.m / 2 * 128 / self._scale_run

    @cached_property
    def _token_scale_loads(self) -> float:
        a = self.problem.a
        per_run = isinstance(a, QuantizedType) and a.block_k != WHOLE_AXIS and self._band_tokens == 1
        return per_run * self._slabs * self.config.m / 4 * 128 / self._scale_run

    @cached_property
    def _stage_bytes(self) -> int:
        c, p = self.config, self.problem
        rows = 0 if self._bands else c.n * self.row_scale_bytes
        tokens = (self._bands or p.has_token_scales) * max(c.m // self._band_tokens, 16) * 4
        barriers = 16
        return (
            c.m * c.k * p.token_bytes
            + self.weight_bytes(c.n, c.k)
            + c.k // self._scale_run * (rows + tokens)
            + barriers
        )

    @cached_property
    def _fixed_bytes(self) -> int:
        """The writer's buffer and barriers."""
        c, p = self.config, self.problem
        items = self._slabs // p.halves * c.m // FRAGMENT_TOKENS
        inboxes = ceil_div(items, c.split_k) * (c.split_k - 1) * p.halves * FRAGMENT_BYTES * c.waves
        return (c.m * c.n // p.rows_per_output * 2 if self._stages_out else max(inboxes, 16)) + 8 * c.waves

    @cached_property
    def _needed_registers(self) -> int:
        """The sums, the partial sums, two chunks of weights, and addresses."""
        c, p = self.config, self.problem
        slabs, partial = self._slabs, 0
        if self._has_partial_sums:
            slabs = slabs if slabs * c.m <= _MOST_PASS_TOKENS else 1
            partial = slabs * c.m // (4 if c.m > _MOST_PASS_TOKENS else 2)
        return self._slabs * c.m // 2 + partial + slabs * min(c.k, 128) * p.token_bytes // 8 + 24

    @property
    def _has_room(self) -> bool:
        """Whether the assembler's reports say that it will neither spill nor serialize."""
        c, p = self.config, self.problem
        streams = ceil_div(c.n, _SCALE_THREADS) * (1 + p.b.has_zeros) + p.has_token_scales * ceil_div(
            c.m // self._band_tokens, _SCALE_THREADS
        )
        loaders_fit = 16 + streams * (2 + c.k // self._scale_run) <= self._registers[0]
        reads_broadcasts = p.b_layout is Layout.along_k and not (p.has_token_scales and p.b.element.bits == 8)
        margin = (
            8 * (c.waves == 16)
            + 24 * (p.is_grouped and not self._has_partial_sums)
            + 16 * self._slabs * reads_broadcasts
        )
        return loaders_fit and self._needed_registers + margin <= self._registers[1]

    @property
    def _launch_registers(self) -> int:
        return REGISTERS_PER_SM // (self.threads * self.config.blocks_per_sm) // 8 * 8

    @cached_property
    def _registers(self) -> tuple[int, int]:
        """For a thread that loads, and one that multiplies. The loaders give up as few as will do."""
        pool = self._launch_registers * (self._groups + 1)
        splits = [(loader, min(248, (pool - loader) // self._groups // 8 * 8)) for loader in (56, 48, 40)]
        return next(
            (split for split in splits if split[1] >= self._needed_registers + 16),
            max(splits, key=lambda split: split[1]),
        )


def _tensor_map(
    index: int, operand: str, matrix: ByteMatrix, item: int, rows: int, row_bytes: int, *, swizzled: bool = True
) -> TensorMap:
    """The map whose box is one panel of SharedTile<rows, row_bytes, swizzled>."""
    panel = math.gcd(row_bytes, 128) if swizzled else row_bytes
    return TensorMap(
        offset=index * TENSOR_MAP_BYTES,
        pointer=OPERANDS.index(operand),
        element_bytes=item,
        shape=(matrix.row_bytes // item, matrix.rows, matrix.matrices),
        pitches=(matrix.pitch, matrix.matrix_pitch),
        box=(panel // item, rows, 1),
        swizzle=panel if swizzled else 0,
    )
