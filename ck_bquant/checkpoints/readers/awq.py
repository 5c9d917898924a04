"""AWQ's GEMM layout: codes and zeros packed along N, in an interleaved order."""

from typing import Annotated, Literal

import torch

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.int32_words import nibbles_of
from ck_bquant.checkpoints.readers import base
from ck_bquant.checkpoints.readers.base import Activations, Reader, Shape, Weight
from ck_bquant.checkpoints.readers.quark import Export, PackMethod
from ck_bquant.checkpoints.readers.sections import ROOT, AnyCase, Config, Flag, GroupSize
from ck_bquant.checkpoints.readers.tool_keys import IntegerType, ToolKeys
from ck_bquant.scheme import Scheme

_Layout = Annotated[Literal["gemm"] | None, AnyCase]


class _Config(ToolKeys):
    synonyms = {"w_bit": "bits", "q_group_size": "group_size"}  # noqa: RUF012 (a ClassVar of Section)
    bits: Literal[4] = 4
    group_size: GroupSize = 128
    zero_point: Flag = True
    version: _Layout = None
    format: _Layout = None
    checkpoint_format: _Layout = None
    backend: str | None = None
    method: Literal["awq"] = "awq"
    data_type: IntegerType = "int"
    packing_format: Literal["auto_awq", "auto_round:auto_awq"] | None = None
    # Only Quark writes these.
    pack_method: PackMethod | None = None
    export: Export | None = None


class Awq(Reader):
    parts = ("qweight", "qzeros", "scales")

    def __init__(self, config: Config) -> None:
        self._config = keys = _Config.parse(config)
        if "llm" in (keys.backend or "").lower():
            base.refuse_if_set(f"{ROOT}.backend", keys.backend)
        methods = {keys.pack_method, keys.export.pack_method if keys.export else None} - {None}
        if len(methods) > 1:
            raise ValueError(f"{ROOT}.pack_method is {keys.pack_method!r}; expected the same as export.pack_method")
        self._is_from_quark, self._awq_order = bool(methods or keys.export), "order" not in methods

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        n, k = base.matrix_shape(stored, shape)
        config = self._config.for_layer(stored)
        block = (1, config.group_size)
        groups = base.checked_grid(stored, "group_size", shape, block)[1]
        codes = nibbles_of(stored.words("qweight", k, n / 8), n, awq_order=self._awq_order)
        zeros = nibbles_of(stored.words("qzeros", groups, n / 8), n, awq_order=self._awq_order)
        if not config.zero_point and self._is_signed(stored, zeros):
            codes, zeros = codes ^ 8, zeros ^ 8
        return Weight(base.integer_weight(4, codes.T, stored.scales("scales", (groups, n)).T, zeros.T, block))

    def rule_for(self, stored: Stored) -> object:
        return self._config.for_layer(stored)

    def declared_scheme(self, stored: Stored) -> Scheme | None:
        config = self._config.for_layer(stored)
        scheme = Scheme("int4", (1, config.group_size), zero_point=config.zero_point)
        return None if self._config.leaves_dense(stored) else scheme

    def activations(self, stored: Stored) -> Activations:
        self._config.for_layer(stored).refuse_quantized_inputs()
        return Activations()

    def _is_signed(self, stored: Stored, zeros: torch.Tensor) -> bool:
        """Without a zero point, Quark stores two's complement and zeros of 0; the others, value + 8 and zeros of 8."""
        if bool((zeros == 8).all()):
            return False
        if zeros.any() and not self._is_from_quark:
            raise ValueError(f"{stored.key('qzeros')} is asymmetric; expected all 0 or all 8, as zero_point is false")
        return True
