"""The default config of each pipeline."""

from dataclasses import replace

from ck_bquant.gpu.config import Config
from ck_bquant.gpu.operands import KernelProblem
from ck_bquant.gpu.pipelines import Decode, Hopper
from ck_bquant.gpu.target import Target

DECODE_MAX_M = {True: 8, False: 32}


def default_config(pipeline: str, problem: KernelProblem, target: Target, m: int, n: int, k: int) -> Config:
    if pipeline == "portable":
        return Config("portable", 64, 64, 32, 4) if m > 16 else Config("portable", 16, 64, 64, 4)
    if pipeline == "decode":
        config = Config("decode", 1 if m == 1 else 8 if m <= 8 else 16, 16, 128, 8, 2, prefetch_k=1024)
        return replace(config, stages=1) if Decode(problem, config, target).fault() else config
    tile = next((t for t in (16, 64) if m <= t), 128)
    config = Config("hopper", tile, 128, 128, 8, 4, split_k=2 if k >= 512 and m <= 64 else 1, prefetch_k=512)
    return replace(config, stages=3) if Hopper(problem, config, target).fault() else config
