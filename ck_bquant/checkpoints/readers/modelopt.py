"""NVIDIA's ModelOpt: FP8, NVFP4 and int4 AWQ. All its scales multiply."""

from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Annotated, Literal

import torch

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers import base
from ck_bquant.checkpoints.readers.base import Activations, Reader, Shape, Weight
from ck_bquant.checkpoints.readers.sections import ROOT, AnyCase, Config, Flag, GroupSize, Names, Off, Root
from ck_bquant.formats import ELEMENTS
from ck_bquant.scheme import SCHEMES, Scheme
from ck_bquant.tensor import QuantTensor

SIDE_FILE = "hf_quant_config.json"
"""Older exports have their config only in there."""

_SCHEMES = {
    "fp8": ("fp8_tensor", "fp8_tensor"),
    "nvfp4": ("nvfp4", "nvfp4"),
    "w4a16_nvfp4": ("nvfp4", None),
    "w4a16_awq": ("int4_g128", None),
}
"""For the weights and for the inputs."""


class _Config(Root):
    harmless = (
        "config_groups",  # quant_algo again, in the words of compressed-tensors
        *("kv_cache_quant_algo", "kv_cache_scheme"),  # attention and its cache stay in the model's dtype
    )
    quant_algo: Annotated[Literal["fp8", "nvfp4", "w4a16_nvfp4", "w4a16_awq"], AnyCase]
    group_size: GroupSize | None = None
    has_zero_point: Off = None
    pre_quant_scale: Flag | None = None  # the tensors show which layers have one
    ignore: Names = None
    exclude_modules: Names = None


class ModelOpt(Reader):
    parts = ("weight_scale", "weight_scale_2", "pre_quant_scale")

    def __init__(self, config: Config) -> None:
        self._config = keys = _Config.parse(flattened(config))
        weights, inputs = _SCHEMES[keys.quant_algo]
        self._scheme, self._a_quant = SCHEMES[weights], SCHEMES[inputs] if inputs else None
        if weights == "int4_g128":
            self._scheme = replace(self._scheme, block=(1, keys.group_size or 128), scale_dtype=torch.float32)
        elif weights == "nvfp4":
            base.require(f"{ROOT}.group_size", keys.group_size, (None, self._scheme.block[1]))

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        if self._scheme.element == "int4":
            return Weight(self._awq_weight(stored, shape))
        weight = base.plain_weight(stored, shape, self._scheme.element, self._scheme.block, "weight", "weight_scale")
        if self._scheme.outer_scale:
            weight = weight.with_fields(outer_scales=stored.outer_scales("weight_scale_2", shape))
        return Weight(weight)

    def rule_for(self, stored: Stored) -> object:
        return self._scheme

    def declared_scheme(self, stored: Stored) -> Scheme | None:
        patterns = *(self._config.ignore or ()), *(self._config.exclude_modules or ())
        return None if any(fnmatchcase(name, each) for each in patterns for name in stored.names) else self._scheme

    def activations(self, stored: Stored) -> Activations:
        return Activations(self._a_quant, stored.input_scale()) if self._a_quant else Activations()

    def _awq_weight(self, stored: Stored, shape: Shape) -> QuantTensor:
        """Two's complement, paired along N. The factors that AWQ gives the input become outer scales along K."""
        (n, k), int4, block = base.matrix_shape(stored, shape), ELEMENTS["int4"], self._scheme.block
        codes = int4.unpack(stored.take("weight", int4.dtypes, (int4.bytes_for(n), k)).T, n).T ^ 8
        scales = stored.scales("weight_scale", base.checked_grid(stored, "group_size", shape, block))
        factors = stored.scales("pre_quant_scale", (1, k)).float() if "pre_quant_scale" in stored else None
        return base.integer_weight(4, codes, scales, None, block).with_fields(outer_scales=factors)


def flattened(config: Config) -> Config:
    """SIDE_FILE has its keys one level down, and names no method."""
    if not isinstance(inner := config.get("quantization"), dict):
        return config
    return {"quant_method": "modelopt", **{key: each for key, each in config.items() if key != "quantization"}, **inner}
