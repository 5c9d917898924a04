"""AMD Quark's exports: int4, uint4, int8, FP8 and MX."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import BeforeValidator, ConfigDict, StrictInt

from ck_bquant.checkpoints.errors import UnsupportedError
from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.int32_words import nibbles_of
from ck_bquant.checkpoints.readers import base
from ck_bquant.checkpoints.readers.base import Activations, Block, Reader, Shape, Weight, refuse_if_set, require
from ck_bquant.checkpoints.readers.sections import ROOT, BlockSize, Config, Flag, GroupSize, Names, Off, Root, Section
from ck_bquant.formats import E8M0
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor

PackMethod = Literal["reorder", "order"]

_ELEMENT_OF = {"int4": "int4", "uint4": "int4", "int8": "int8", "fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "fp4": "e2m1"}
_ROTATIONS = ("rotation", "quarot")
_FOLDED_ALGORITHMS = ("autoround", "autosmoothquant", "awq", "gptaq", "gptq", "qronos", "smooth", "smoothquant")
# The others clip, by percentile or by error, or round the scale.
_PLAIN_OBSERVERS = (
    *(f"Per{part}MinMaxObserver" for part in ("Tensor", "Channel", "Group", "Block2D")),
    "PerBlockMXObserver",
    "PerBlockMXBufferReuseObserver",
    "PlaceholderObserver",
)


class Export(Section):
    harmless = ("min_kv_scale", "weight_merge_groups")
    weight_format: Literal["real_quantized"] = "real_quantized"
    pack_method: PackMethod | None = None
    kv_cache_group: Names = None


class _Tensor(Section):
    harmless = ("enable_buffer_reuse", "max_input_numel")
    synonyms = {"dynamic": "is_dynamic", "axis": "ch_axis"}  # noqa: RUF012 (a ClassVar of Section)
    dtype: Literal["int4", "uint4", "int8", "fp8_e4m3", "fp8_e5m2", "fp4"]
    qscheme: Literal["per_tensor", "per_channel", "per_group", "per_block"]
    ch_axis: StrictInt | None = None
    group_size: GroupSize | None = None
    block_size: BlockSize | None = None
    symmetric: Flag | None = None
    scale_format: Literal["e8m0", "float32"] | None = None
    zero_point_type: Literal["int32"] | None = None
    mx_element_dtype: str | None = None
    is_scale_quant: Off = None
    # For weights, the codes and scales already hold what these did.
    is_dynamic: Flag | None = None
    observer_cls: str | None = None
    round_method: str | None = None
    scale_type: str | None = None
    scale_calculation_mode: str | None = None

    def weight_element_and_block(self, where: str) -> tuple[str, Block]:
        return self.element_and_block(where, channel_axes=(0, -2), group_axes=(-1, 1))

    def element_and_block(
        self, where: str, channel_axes: Iterable[int], group_axes: Iterable[int]
    ) -> tuple[str, Block]:
        require(f"{where}.mx_element_dtype", self.mx_element_dtype, (None, self.dtype))
        element = _ELEMENT_OF[self.dtype]
        if self.qscheme == "per_tensor":
            return element, (-1, -1)
        if self.qscheme == "per_channel":
            require(f"{where}.ch_axis", self.ch_axis, tuple(channel_axes))
            return element, (1, -1)
        if self.qscheme == "per_group":
            require(f"{where}.ch_axis", self.ch_axis, (None, *group_axes))
            return element, (1, base.needed(f"{where}.group_size", self.group_size))
        rows, columns = base.needed(f"{where}.block_size", self.block_size)
        return element, (rows, columns)


class _Layer(Section):
    """A tensor's spec is parsed when a layer needs it, as those of dense layers and of attention never count."""

    harmless = ("target_device",)
    weight: Any = None
    bias: Any = None
    input_tensors: Any = None
    output_tensors: Any = None


class _Algorithm(Section):
    """Its other keys are settings for calibration."""

    model_config = ConfigDict(extra="ignore")
    name: str
    scaling_layers: Any = None
    r1: Flag | None = None
    r3: Flag | None = None
    r4: Flag | None = None
    online_r1_rotation: Flag | None = None

    def refuse_unless_folded(self, where: str) -> None:
        require(f"{where}.name", self.name.lower(), (*_FOLDED_ALGORITHMS, *_ROTATIONS))
        if self.name.lower() not in _ROTATIONS:
            return
        if self.r1 is None and (self.name == "quarot" or not self.scaling_layers):
            raise ValueError(f"{where} is a {self.name} that does not say where it applies; expected r1 to r4")
        for key in ("online_r1_rotation", "r3", "r4"):
            refuse_if_set(f"{where}.{key}, a rotation of activations,", getattr(self, key))


_Algorithms = Annotated[list[_Algorithm] | None, BeforeValidator(lambda one: [one] if isinstance(one, dict) else one)]


class _Config(Root):
    harmless = ("kv_cache_post_rope", "log_severity_level", "quant_mode")
    global_quant_config: _Layer | None = None
    layer_type_quant_config: dict[str, _Layer] | None = None
    layer_quant_config: dict[str, _Layer] | None = None
    kv_cache_quant_config: dict[str, Any] | None = None
    softmax_quant_spec: Any = None
    exclude: Names = None
    algo_config: _Algorithms = None
    pre_quant_opt_config: _Algorithms = None
    export: Export | None = None
    pack_method: PackMethod | None = None


class _Found(NamedTuple):
    where: str
    layer: _Layer


class Quark(Reader):
    parts = ("weight_scale", "weight_zero_point", "input_scale")

    def __init__(self, config: Config) -> None:
        self._config = keys = _Config.parse(config)
        for key in ("algo_config", "pre_quant_opt_config"):
            for index, algorithm in enumerate(getattr(keys, key) or ()):
                algorithm.refuse_unless_folded(f"{ROOT}.{key}.{index}")
        export = keys.export or Export()
        self._awq_order = (export.pack_method or keys.pack_method) != "order"
        self._cached = [*(export.kv_cache_group or ()), *(keys.kv_cache_quant_config or ())]

    def weight(self, stored: Stored, shape: Shape) -> Weight:
        where, layer = self._layer(stored)
        refuse_if_set(f"{where}.bias", layer.bias)
        where += ".weight"
        spec = _parsed(where, base.needed(f"{where}, for {stored.name},", layer.weight))
        element, block = spec.weight_element_and_block(where)
        base.checked_grid(stored, "block_size" if spec.qscheme == "per_block" else "group_size", shape, block)
        if element == "int4":
            require(f"{where}.qscheme, for int4,", spec.qscheme, ("per_tensor", "per_channel", "per_group"))
            return Weight(self._int4(stored, shape, block, spec))
        if element == "int8":
            require(f"{where}.qscheme, for int8,", spec.qscheme, ("per_tensor", "per_channel"))
            require(f"{where}.symmetric, for int8,", spec.symmetric, (None, True))
        return Weight(base.plain_weight(stored, shape, element, block, "weight", "weight_scale"))

    def rule_for(self, stored: Stored) -> object:
        return self._layer(stored), self.feeds_cache(stored)

    def declared_scheme(self, stored: Stored) -> Scheme | None:
        where, layer = self._layer(stored)
        if not _quantizes(layer.weight) or _is_among(self._config.exclude or (), stored):
            return None
        spec = _parsed(f"{where}.weight", layer.weight)
        scale_dtype = E8M0 if spec.scale_format == "e8m0" else None
        return Scheme(*spec.weight_element_and_block(f"{where}.weight"), scale_dtype, spec.dtype == "uint4")

    def activations(self, stored: Stored) -> Activations:
        where, layer = self._layer(stored)
        self._refuse_outputs(stored, where, layer)
        if not _quantizes(layer.input_tensors):
            return Activations()
        where += ".input_tensors"
        spec = _parsed(where, layer.input_tensors)
        element, block = spec.element_and_block(where, channel_axes=(0, 1, -2), group_axes=(-1,))
        if element.startswith("int"):
            require(f"{where}.dtype", spec.dtype, ("int4", "int8"))
            require(f"{where}.symmetric", spec.symmetric, (None, True))
            require(f"{where}.round_method", spec.round_method, (None, "half_even"))
        if spec.is_dynamic:
            return Activations(_dynamic_scheme(where, spec, element, block))
        require(f"{where}.qscheme, for static scales,", spec.qscheme, ("per_tensor",))
        return Activations(Scheme(element, block, torch.float32), stored.input_scale())

    def check_dense(self, stored: Stored) -> None:
        where, layer = self._layer(stored)
        if not _quantizes(layer.weight) and not _is_among(self._config.exclude or (), stored):
            self._refuse_outputs(stored, where, layer)
            if _quantizes(layer.input_tensors):
                refuse_if_set(f"{where}.input_tensors, for the dense {stored.name},", layer.input_tensors)

    def feeds_cache(self, stored: Stored) -> bool:
        return super().feeds_cache(stored) or _is_among(self._cached, stored)

    def _refuse_outputs(self, stored: Stored, where: str, layer: _Layer) -> None:
        refuse_if_set(f"{ROOT}.softmax_quant_spec", self._config.softmax_quant_spec)
        if _quantizes(layer.output_tensors) and not _is_among(self._cached, stored):
            refuse_if_set(f"{where}.output_tensors", layer.output_tensors)

    def _layer(self, stored: Stored) -> _Found:
        config = self._config
        for pattern, layer in (config.layer_quant_config or {}).items():
            if _is_among([pattern], stored):
                return _Found(f"{ROOT}.layer_quant_config.{pattern}", layer)
        if linear := (config.layer_type_quant_config or {}).get("Linear"):
            return _Found(f"{ROOT}.layer_type_quant_config.Linear", linear)
        return _Found(f"{ROOT}.global_quant_config", config.global_quant_config or _Layer())

    def _int4(self, stored: Stored, shape: Shape, block: Block, spec: _Tensor) -> QuantTensor:
        n, k = base.matrix_shape(stored, shape)
        rows, groups = base.checked_grid(stored, "group_size", shape, block)
        is_signed = spec.dtype == "int4"

        def unpacked(part: str, count: int, length: int) -> torch.Tensor:
            codes = nibbles_of(stored.words(part, count, length / 8), length, awq_order=self._awq_order)
            return codes ^ 8 if is_signed else codes  # from two's complement to value + 8

        # Weights in groups are stored transposed, even if a group is a whole row.
        codes = unpacked("weight", k, n).T if spec.qscheme == "per_group" else unpacked("weight", n, k)
        has_zeros = not is_signed or spec.symmetric is False or "weight_zero_point" in stored
        zeros = unpacked("weight_zero_point", groups, rows).T if has_zeros else None
        return base.integer_weight(4, codes, stored.scales("weight_scale", (groups, rows)).T, zeros, block)


def _is_among(patterns: Iterable[str], stored: Stored) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns for name in stored.names)


def _quantizes(spec: object) -> bool:
    return spec not in (None, {}, []) and not (isinstance(spec, dict) and spec.get("dtype") in ("float16", "bfloat16"))


def _parsed(where: str, spec: object) -> _Tensor:
    if isinstance(spec, list):
        raise UnsupportedError(f"{where} is a list of stages, as for NVFP4, which is not supported")
    return _Tensor.parse(spec, where)


def _dynamic_scheme(where: str, spec: _Tensor, element: str, block: Block) -> Scheme:
    require(f"{where}.observer_cls", spec.observer_cls, (None, *_PLAIN_OBSERVERS))
    if spec.scale_format != "e8m0":
        require(f"{where}.scale_type", spec.scale_type, (None, "float", "float32", "float16", "bfloat16"))
        scheme = Scheme(element, block, torch.float32)
        base.refuse_narrow_dynamic(where, scheme)
        return scheme
    require(f"{where}.scale_calculation_mode", spec.scale_calculation_mode, (None, "even", "floor"))
    return Scheme(element, block, E8M0, scale_rounding="floor" if spec.scale_calculation_mode == "floor" else "even")
