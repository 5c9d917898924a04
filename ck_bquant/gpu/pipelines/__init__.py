"""For each pipeline: what it takes, its configs, what they need to launch, and an estimate of their time."""

from ck_bquant.gpu.pipelines.base import Pipeline, Sizes, first_broken
from ck_bquant.gpu.pipelines.decode import Decode
from ck_bquant.gpu.pipelines.hopper import Hopper
from ck_bquant.gpu.pipelines.portable import Portable

PIPELINE_TYPES: dict[str, type[Pipeline]] = {"decode": Decode, "hopper": Hopper, "portable": Portable}

__all__ = ["PIPELINE_TYPES", "Decode", "Hopper", "Pipeline", "Portable", "Sizes", "first_broken"]
