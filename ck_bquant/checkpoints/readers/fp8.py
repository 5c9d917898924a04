"""The "fp8" method: e4m3 with a scale for each block (DeepSeek, Qwen), or for the whole tensor."""

import torch

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers import base
from ck_bquant.checkpoints.readers.base import Activations, Config, Reader, Shape, Weight, require
from ck_bquant.checks import checked_block
from ck_bquant.scheme import E8M0, SCHEMES, Scheme


class Fp8(Reader):
    parts = ("weight_scale_inv", "weight_scale")

    def __init__(self, config: Config) -> None:
        require("FP8's fmt", config.get("fmt", "e4m3"), ("e4m3",))
        self._activation_scheme = config.get("activation_scheme", "dynamic").lower()
        require("FP8's activation_scheme", self._activation_scheme, ("dynamic", "static"))
        self._block = checked_block(config.get("weight_block_size") or (-1, -1))
        self._input_scale_dtype = E8M0 if config.get("scale_fmt") == "ue8m0" else torch.float32

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        # Both multiply, despite the name.
        scales = "weight_scale" if "weight_scale" in stored else "weight_scale_inv"
        return Weight(base.plain_weight(stored, shape, "e4m3", self._block, "weight", scales))

    def activations(self, stored: Stored) -> Activations:
        if self._activation_scheme == "static":
            part = "activation_scale" if "activation_scale" in stored else "input_scale"
            return Activations(SCHEMES["fp8_tensor"], stored.input_scale(part))
        return Activations(Scheme("e4m3", (1, self._block[1]), self._input_scale_dtype))
