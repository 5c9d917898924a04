"""GPTQ, v1 and v2: codes packed along K, zeros along N."""

from typing import Annotated, Literal

import torch
from pydantic import Field

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.int32_words import codes_of
from ck_bquant.checkpoints.readers import base
from ck_bquant.checkpoints.readers.base import Activations, Reader, Shape, Weight
from ck_bquant.checkpoints.readers.sections import AnyCase, Config, GroupSize, Off
from ck_bquant.checkpoints.readers.tool_keys import IntegerType, ToolKeys
from ck_bquant.formats.elements import integer_element
from ck_bquant.formats.packing import grid_shape
from ck_bquant.scheme import Scheme

_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}
_Layout = Annotated[Literal["gptq", "gptq_v2"] | None, AnyCase]


class _Config(ToolKeys):
    harmless = (*ToolKeys.harmless, "backend")
    synonyms = {"w_bit": "bits", "wbits": "bits", "q_group_size": "group_size"}  # noqa: RUF012 (a ClassVar of Section)
    width: Literal[2, 3, 4, 8] = Field(alias="bits")
    group_size: GroupSize = 128
    format: _Layout = None
    checkpoint_format: _Layout = None
    is_marlin_format: Off = None
    method: Literal["gptq"] = "gptq"
    data_type: IntegerType = "int"
    packing_format: Literal["auto_gptq", "auto_round:auto_gptq"] | None = None

    @property
    def stores_zero_minus_one(self) -> bool:
        # transformers fills in a default for one of these keys, so "gptq" yields to the other.
        return "gptq_v2" not in (self.format, self.checkpoint_format)


class Gptq(Reader):
    parts = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, config: Config) -> None:
        self._config = _Config.parse(config)

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        n, k = base.matrix_shape(stored, shape)
        config = self._config.for_layer(stored)
        bits, block = config.width, (1, config.group_size)
        # g_idx, where there is one, bears out any size of group.
        grid = grid_shape(shape, block) if "g_idx" in stored else base.checked_grid(stored, "group_size", shape, block)
        groups = grid[1]

        words = stored.words("qweight", k * bits / 32, n).T
        codes = codes_of(words, bits, k)
        scales = stored.scales("scales", (groups, n)).T
        zeros = _zeros(stored.words("qzeros", groups, n * bits / 32), n, config).T
        order = None
        if "g_idx" in stored or (config.desc_act and groups > 1):
            codes, order = base.sorted_by_group(stored, "g_idx", codes, block)
        return Weight(base.integer_weight(bits, codes, scales, zeros, block), order)

    def rule_for(self, stored: Stored) -> object:
        return self._config.for_layer(stored)

    def declared_scheme(self, stored: Stored) -> Scheme | None:
        config = self._config.for_layer(stored)
        scheme = Scheme(
            integer_element(config.width, has_zeros=not config.sym).name,
            (1, config.group_size),
            zero_point=not config.sym,
        )
        return None if self._config.leaves_dense(stored) else scheme

    def activations(self, stored: Stored) -> Activations:
        self._config.for_layer(stored).refuse_quantized_inputs()
        return Activations()


def _zeros(words: torch.Tensor, n: int, config: _Config) -> torch.Tensor:
    bits = config.width
    as_stored, middle = codes_of(words, bits, n), 1 << (bits - 1)
    # A symmetric zero is the middle code by definition. Some files have v2's words under v1's label.
    if config.sym and any(bool((as_stored == code).all()) for code in (middle - 1, middle)):
        return torch.full_like(as_stored, middle)
    if not config.stores_zero_minus_one:
        return as_stored
    if bits not in _ONE_IN_EACH_FIELD:  # these cross words, and are lessened one by one
        return (as_stored + 1) % (2 * middle)
    # The writer subtracts from the whole word, so a zero of 0 has borrowed from its neighbour.
    return codes_of((words.long() + _ONE_IN_EACH_FIELD[bits]).int(), bits, n)
