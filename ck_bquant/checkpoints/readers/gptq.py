"""GPTQ, v1 and v2: codes packed along K, zeros along N."""

import torch

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.int32_words import bytes_of, nibbles_of
from ck_bquant.checkpoints.readers import base
from ck_bquant.checkpoints.readers.base import Config, Reader, Shape, Weight, require
from ck_bquant.packing import grid_shape
from ck_bquant.tensor import QuantTensor

_ONE_IN_EACH_FIELD = {4: 0x11111111, 8: 0x01010101}


class Gptq(Reader):
    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, config: Config) -> None:
        base.refuse_options("GPTQ", config, ("rotation", "adapter", "is_marlin_format"))
        require("GPTQ's pack_dtype", config.get("pack_dtype", "int32"), ("int32",))
        require("GPTQ's bits", config.get("bits"), _ONE_IN_EACH_FIELD)
        # transformers fills in a default for one of these keys, so "gptq" yields to the other.
        labels = {str(config[key]).lower() for key in ("checkpoint_format", "format") if config.get(key)}
        for label in labels:
            require("GPTQ's checkpoint_format", label, ("gptq", "gptq_v2"))
        self._stores_zero_minus_one = "gptq_v2" not in labels
        self._config = config

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        n, k = base.matrix_shape(stored, shape)
        config = self._config_of(stored)
        bits = config["bits"]
        require(f"GPTQ's bits for {stored.name}", bits, _ONE_IN_EACH_FIELD)
        block = base.group_block("GPTQ's group_size", config.get("group_size", 128))
        groups = grid_shape(shape, block)[1]

        words = stored.words("qweight", k * bits / 32, n).T
        codes = _fields(words, bits, k)
        scales = stored.scales("scales", (groups, n)).T
        zeros = self._zeros(stored.words("qzeros", groups, n * bits / 32), bits, n, config.get("sym", True)).T
        order = None
        if "g_idx" in stored or (config.get("desc_act") and groups > 1):
            codes, order = base.sorted_by_group(stored, "g_idx", codes, block)
        if bits == 4:
            return Weight(base.int4_weight(codes, scales, zeros, block), order)
        if bool((zeros != 128).any()):
            raise ValueError(f"{stored.key('qzeros')} is asymmetric, which is not supported with 8 bits")
        return Weight(QuantTensor(codes ^ 128, scales, element="int8", block=block), order)

    def _config_of(self, stored: Stored) -> Config:
        """`dynamic` maps patterns to overrides, and the first match wins. "-:" marks layers that stay dense."""
        for pattern, overrides in (self._config.get("dynamic") or {}).items():
            if not pattern.startswith("-:") and base.matches(pattern.removeprefix("+:"), stored):
                return {**self._config, **overrides}
        return self._config

    def _zeros(self, words: torch.Tensor, bits: int, n: int, symmetric: bool) -> torch.Tensor:
        as_stored, middle = _fields(words, bits, n), 1 << (bits - 1)
        # A symmetric zero is the middle code by definition. Some files have v2's words under v1's label.
        if symmetric and any(bool((as_stored == code).all()) for code in (middle - 1, middle)):
            return torch.full_like(as_stored, middle)
        if not self._stores_zero_minus_one:
            return as_stored
        # The writer subtracts from the whole word, so a zero of 0 has borrowed from its neighbour.
        return _fields((words.long() + _ONE_IN_EACH_FIELD[bits]).int(), bits, n)


def _fields(words: torch.Tensor, bits: int, length: int) -> torch.Tensor:
    return nibbles_of(words, length) if bits == 4 else bytes_of(words)[:, :length]
