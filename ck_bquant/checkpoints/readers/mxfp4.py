"""gpt-oss's MXFP4: each stack of experts as <name>_blocks and <name>_scales."""

import torch

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers.base import Reader, Shape, Weight
from ck_bquant.checkpoints.readers.sections import Config, Root
from ck_bquant.formats.packing import grid_shape
from ck_bquant.scheme import SCHEMES, Scheme
from ck_bquant.tensor import QuantTensor

_BLOCK = SCHEMES["mxfp4"].block


class _Config(Root):
    harmless = ("dequantize",)


class Mxfp4(Reader):
    parts = ("weight_blocks", "weight_scales")

    def __init__(self, config: Config) -> None:
        _Config.parse(config)

    def declared_scheme(self, stored: Stored) -> Scheme | None:
        return SCHEMES["mxfp4"] if ".experts." in stored.name else None

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        grid = grid_shape(shape, _BLOCK)
        data = stored.take("weight_blocks", (torch.uint8,), (*grid, _BLOCK[1] // 2)).flatten(-2)
        scales = stored.scales("weight_scales", grid, takes_bytes=True)
        return Weight(QuantTensor(data, scales, element="e2m1", block=_BLOCK, shape=shape))
