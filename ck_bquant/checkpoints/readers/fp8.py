"""The "fp8" method: e4m3 with a scale for each block (DeepSeek, Qwen), row (GPTQModel) or tensor."""

from typing import Annotated, Any, Literal

import torch
from pydantic import BeforeValidator

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers import base
from ck_bquant.checkpoints.readers.base import Activations, Block, Reader, Shape, Weight, require
from ck_bquant.checkpoints.readers.quark import Export
from ck_bquant.checkpoints.readers.sections import ROOT, AnyCase, BlockSize, Config, Flag, Names
from ck_bquant.checkpoints.readers.tool_keys import ToolKeys
from ck_bquant.formats import E8M0
from ck_bquant.scheme import SCHEMES, Scheme
from ck_bquant.tensor import QuantTensor

_E4m3 = Annotated[Literal["e4m3", "fp8", "float8_e4m3", "float8_e4m3fn"] | None, AnyCase]
_TENSOR, _ROW = (-1, -1), (1, -1)


class _Config(ToolKeys):
    harmless = (*ToolKeys.harmless, "is_checkpoint_fp8_serialized", "kv_cache_scheme", "packing_format")
    activation_scheme: Annotated[Literal["dynamic", "static"] | None, AnyCase] = "dynamic"
    weight_block_size: Annotated[BlockSize | None, BeforeValidator(lambda size: None if size == [] else size)] = None
    scale_fmt: Annotated[Literal["float", "ue8m0"] | None, AnyCase] = None
    weight_per_tensor: Flag | None = None
    act_per_tensor: Flag | None = None
    ignored_layers: Names = None
    modules_to_convert: Names = None
    fmt: _E4m3 = None
    format: _E4m3 = None
    checkpoint_format: _E4m3 = None
    expert_dtype: _E4m3 = None
    store_dtype: _E4m3 = None
    bits: Literal[8] = 8
    sym: Literal[True] | None = True
    data_type: Literal["fp", "fp8", "fp8_e4m3", "fp8_sym"] = "fp"
    group_size: Any = None
    export: Export | None = None  # only Quark writes it
    # Only GPTQModel writes these.
    method: Literal["fp8"] | None = None
    weight_scale_method: Annotated[Literal["tensor", "row", "block"] | None, AnyCase] = None
    weight_scale_semantics: Annotated[Literal["inverse"] | None, AnyCase] = None

    @property
    def is_from_gptqmodel(self) -> bool:
        return bool(self.weight_scale_method or self.weight_scale_semantics)

    def block(self) -> Block:
        size, method = self.weight_block_size, self.weight_scale_method
        if method and (method == "block") != bool(size):
            raise ValueError(
                f"{ROOT}.weight_scale_method is {method!r} with weight_block_size {size}; expected a match"
            )
        if size and self.weight_per_tensor:
            raise ValueError(f"{ROOT}.weight_per_tensor is True with weight_block_size {size}; expected only one")
        require(f"{ROOT}.group_size", self.group_size, (None, -1, 0, size, size and tuple(size)))
        if size:
            return size[0], size[1]
        return _ROW if self.is_from_gptqmodel and method != "tensor" else _TENSOR


class Fp8(Reader):
    parts = ("weight_scale_inv", "weight_scale")

    def __init__(self, config: Config) -> None:
        self._config = _Config.parse(config)

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        config = self._config.for_layer(stored)
        block = config.block()
        base.checked_grid(stored, "weight_block_size", shape, block)
        # Except in GPTQModel's files, both multiply, despite the name.
        scales = "weight_scale" if "weight_scale" in stored and not config.is_from_gptqmodel else "weight_scale_inv"
        weight = base.plain_weight(stored, shape, "e4m3", block, "weight", scales)
        if config.is_from_gptqmodel:
            weight = QuantTensor(weight.data, 1 / weight.scales.float(), element="e4m3", block=weight.block)
        return Weight(weight)

    def rule_for(self, stored: Stored) -> object:
        return self._config.for_layer(stored)

    def declared_scheme(self, stored: Stored) -> Scheme | None:
        if self._config.leaves_dense(stored, self._config.ignored_layers):
            return None
        return Scheme("e4m3", self._config.for_layer(stored).block(), torch.float32)

    def activations(self, stored: Stored) -> Activations:
        config = self._config.for_layer(stored)
        base.refuse_if_set(f"{ROOT}.activation", config.activation)
        is_implied = "activation_scheme" not in config.model_fields_set
        if not config.activation_scheme or (is_implied and config.is_from_gptqmodel) or (config.act_bits or 8) >= 16:
            return Activations()
        require(f"{ROOT}.act_bits", config.act_bits, (None, 8))
        require(f"{ROOT}.act_data_type", config.act_data_type, (None, "fp", "fp8", "fp8_e4m3", "fp8_sym"))
        require(f"{ROOT}.act_sym", config.act_sym, (None, True))
        require(f"{ROOT}.act_dynamic", config.act_dynamic, (None, config.activation_scheme == "dynamic"))
        if config.activation_scheme == "static":
            part = "activation_scale" if "activation_scale" in stored else "input_scale"
            return Activations(SCHEMES["fp8_tensor"], stored.input_scale(part))
        if config.act_per_tensor or config.export or config.act_group_size == 0:
            block = _TENSOR
        else:
            block = (1, config.act_group_size or config.block()[1])
        return Activations(Scheme("e4m3", block, E8M0 if config.scale_fmt == "ue8m0" else torch.float32))
