"""The portable pipeline; see include/ck_bquant/gemm/portable_pipeline.hpp."""

from collections.abc import Iterator

import torch

from ck_bquant.gpu.config import Config
from ck_bquant.gpu.operands import KernelProblem
from ck_bquant.gpu.pipelines.base import Pipeline, Rule, Sizes
from ck_bquant.gpu.target import Target
from ck_bquant.packing import ceil_div
from ck_bquant.problem import Problem

_TILES = ((16, 64, 64, 4), (32, 64, 64, 4), (64, 64, 32, 4), (16, 128, 32, 4), (64, 128, 32, 8), (128, 128, 32, 8))


class Portable(Pipeline):
    name = "portable"

    @staticmethod
    def needs(problem: Problem, target: Target) -> list[Rule]:
        return [(not problem.a_quant and not problem.out_quant, "quantization to run apart")]

    @classmethod
    def candidates(cls, problem: KernelProblem, target: Target, *, exhaustive: bool) -> Iterator[Config]:
        for m, n, k, waves in _TILES:
            for depth in (k, 2 * k) if exhaustive else (k,):
                yield Config(cls.name, m, n, depth, waves)

    def tile_rules(self) -> list[Rule]:
        c = self.config
        return [
            (c.waves in (4, 8), "4 or 8 waves"),
            (c.m in (16, 32, 64, 128) and c.m >= 4 * c.waves, "m of 16, 32, 64 or 128, and at least 4 for each wave"),
            (c.n in (64, 128) and c.k in (32, 64, 128), "n of 64 or 128, and k of 32, 64 or 128"),
            (c.n >= 64 * self.problem.halves, "n of 128 for a gated activation"),
            (c.stages == c.cluster == 1, "no stages, split or multicast"),
        ]

    @property
    def shared_bytes(self) -> int:
        c = self.config
        return (c.m + c.n) * c.k * (2 if self.problem.a == torch.bfloat16 else 4)

    def blocks(self, sizes: Sizes) -> int:
        return self.most_tiles(sizes)

    def estimate_us(self, sizes: Sizes) -> float:
        c = self.config
        tiles = sizes.likely_m_tiles(c.m) * ceil_div(sizes.n, c.n) / self.target.multiprocessors
        busy_us = (c.m * 0.6 + c.n * 1.4 + c.m * c.n / 128) * c.k / 32_000
        latency_us = 0.6
        return 3 + ceil_div(sizes.k, c.k) * (latency_us * max(1, tiles * c.waves / 12) + busy_us * max(1, tiles))
