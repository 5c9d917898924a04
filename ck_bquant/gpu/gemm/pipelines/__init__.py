"""Each pipeline owns what it takes, its routes, its configs, its kernel's arguments and an estimate of its time."""

from ck_bquant.gpu.gemm.config import Config
from ck_bquant.gpu.gemm.pipelines.base import Pipeline
from ck_bquant.gpu.gemm.pipelines.decode import Decode
from ck_bquant.gpu.gemm.pipelines.hopper import Hopper
from ck_bquant.gpu.gemm.pipelines.multistage import Multistage
from ck_bquant.gpu.gemm.pipelines.portable import Portable
from ck_bquant.gpu.gemm.pipelines.shifted import ShiftedHopper
from ck_bquant.gpu.gemm.pipelines.vendor import Vendor

KINDS: tuple[type[Pipeline], ...] = (Portable, Decode, Multistage, Hopper, ShiftedHopper, Vendor)
"""One that takes over some routes of another comes after it."""
PIPELINES = tuple(dict.fromkeys(kind.name for kind in KINDS))


def config_named(name: str) -> Config:
    return Config.parse(name, PIPELINES)


def kind_of(config: Config) -> type[Pipeline]:
    return next(kind for kind in reversed(KINDS) if kind.name == config.pipeline and kind.own_route in config.route)
