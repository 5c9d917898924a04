"""CkConfig: what vLLM asks for each layer's method."""

from copy import deepcopy
from functools import cached_property, partial
from typing import Any, Self

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS, get_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)
from vllm.model_executor.models.utils import WeightsMapper
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_safetensors_params_metadata

from ck_bquant.checkpoints import METHOD
from ck_bquant.checkpoints.readers import reader_for
from ck_bquant.checkpoints.readers.base import Reader, require
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.integrations.vllm.experts import CkExpertsMethod
from ck_bquant.integrations.vllm.head import CkHeadMethod
from ck_bquant.integrations.vllm.linear import CkLinearMethod
from ck_bquant.integrations.vllm.names import Names
from ck_bquant.integrations.vllm.startup import Startup
from ck_bquant.integrations.vllm.tables import CkTableMethod, TiedHeadMethod
from ck_bquant.integrations.vllm.versions import EMBEDDINGS_NAME, GPT_OSS_METHODS, SHARED_METHODS, as_stored
from ck_bquant.integrations.vllm.warmup import logger
from ck_bquant.nn.dense_experts import ROUTERS


class CkConfig(QuantizationConfig):
    """`checkpoint` is the quantization_config, or None for a dense checkpoint. It is pickled for the workers."""

    def __init__(self, checkpoint: dict[str, Any] | None) -> None:
        super().__init__()
        self._checkpoint, self._vllms, self._vllms_refusal = checkpoint, None, ""
        self._renamed: dict[str, str] = {}
        self._quantized: set[str] = set()
        if checkpoint is not None:
            try:
                self._vllms = get_quantization_config(_vllms_name(checkpoint)).from_config(deepcopy(checkpoint))
            except Exception as error:  # such as act-order, which matters only if a layer needs vLLM
                self._vllms_refusal = str(error)

    @staticmethod
    def method_for(checkpoint: dict[str, Any], hf_config: Any) -> Any:
        """Our name if we read this checkpoint, and otherwise that of the method that vLLM would choose."""
        vllms = _vllms_name(checkpoint, hf_config)
        is_gpt_oss = getattr(hf_config, "model_type", None) == "gpt_oss"
        try:
            require("the checkpoint's method", vllms, GPT_OSS_METHODS if is_gpt_oss else SHARED_METHODS)
            _reader_for(checkpoint)
        except ValueError as error:
            logger.warning("ck_bquant runs no layer. vLLM runs all on its own %s method: %s", vllms, error)
            return vllms
        return METHOD

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(config)

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def get_min_capability(cls) -> int:
        return 80 if current_platform.is_cuda() else 0

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return list(ACTIVATION_DTYPES)

    def get_cache_scale_mapper(self) -> Any:
        return (self._vllms or QuantizationConfig).get_cache_scale_mapper()

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        return WeightsMapper()  # vLLM's own drops g_idx

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        if self._checkpoint is not None:
            keys = [key.rpartition(".") for key in get_safetensors_params_metadata(model_name, revision=revision)]
            parts = _reader_for(self._checkpoint).parts
            self._renamed = {f"{name}.weight": name for name, _, _ in keys}
            self._quantized = {name for name, _, part in keys if part in parts}
        if self._vllms:
            self._vllms.maybe_update_config(model_name, hf_config=hf_config, revision=revision)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self._renamed = hf_to_vllm_mapper.apply_dict(self._renamed)
        if self._vllms:
            self._vllms.apply_vllm_mapper(hf_to_vllm_mapper)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        startup, names = self._startup, Names(self.packed_modules_mapping, self._renamed)
        vllms_method = partial(self._vllms_method, layer, prefix)
        if isinstance(layer, RoutedExperts):
            if self._takes(prefix, [(f"{prefix}.{stack}",) for stack in ("gate_up_proj", "down_proj")]):
                return CkExpertsMethod(layer, startup, names, prefix, vllms_method)
            method = UnquantizedFusedMoEMethod(layer.moe_config)
        elif isinstance(layer, LinearBase):
            is_router = (startup.recipe or startup.dummy) and prefix.rpartition(".")[2] in ROUTERS
            is_padded = getattr(layer, "padding_size", 0)  # its constructor writes to the weight
            if not (is_router or is_padded) and self._takes(
                prefix, [(each, prefix) for each in names.of_pieces(prefix)]
            ):
                return CkLinearMethod(startup, names, prefix, vllms_method)
            is_dense = is_router or not self._checkpoint
            method = UnquantizedLinearMethod() if is_dense else vllms_method(f"{prefix} is padded")
            startup.watch(method)
        elif not isinstance(layer, VocabParallelEmbedding):
            return vllms_method("") if self._vllms else None  # attention, and its cache
        elif method := self._table_method(layer, names, prefix or EMBEDDINGS_NAME):
            return method
        else:
            # Without the files' headers, only the config can say that it is dense.
            method = (vllms_method("") if self._vllms and not self._renamed else None) or UnquantizedEmbeddingMethod()
        startup.left(layer, prefix, method, "it is skipped, or not of a kind that we take")
        return method

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_startup"}

    @cached_property
    def _startup(self) -> Startup:
        return Startup(get_current_vllm_config(), None if self._checkpoint is None else _reader_for(self._checkpoint))

    def _table_method(self, layer: Any, names: Names, prefix: str) -> Any:
        """For embeddings or a head. None if they are vLLM's."""
        startup, is_head = self._startup, isinstance(layer, ParallelLMHead)
        is_quantized = names.in_checkpoint(prefix) in self._quantized
        may_be_head = is_head or startup.may_be_head(layer)
        if startup.head_scheme and may_be_head:
            if is_quantized:
                raise ValueError(f"additional_config has a head; expected none, as {prefix} is quantized already")
            return CkHeadMethod(startup, prefix, startup.head_scheme)
        if is_head and startup.tied_table is not None:
            return TiedHeadMethod(startup.tied_table)
        if not is_quantized:
            return None
        if may_be_head and not is_head:
            startup.tied_table = layer
        return CkTableMethod(startup, names, prefix, partial(self._vllms_method, layer, prefix))

    def _takes(self, prefix: str, weights: list[tuple[str, ...]]) -> bool:
        """Each of the layer's weights is given by its names. In a quantized checkpoint the tensors decide, later."""
        if self._checkpoint is not None:
            return True
        chosen = [self._startup.scheme_for(*names) is not None for names in weights]
        if any(chosen) != all(chosen):
            raise ValueError(f"scheme and skip choose only a part of {prefix}; expected all of its weights or none")
        return all(chosen)

    def _vllms_method(self, layer: Any, prefix: str, reason: str) -> Any:
        if not self._vllms:
            raise ValueError(f"{reason}, and vLLM's own method refuses the checkpoint: {self._vllms_refusal}")
        self._vllms.packed_modules_mapping = self.packed_modules_mapping
        return self._vllms.get_quant_method(layer, prefix)


def _vllms_name(checkpoint: dict[str, Any], hf_config: Any = None) -> Any:
    others = (get_quantization_config(name) for name in QUANTIZATION_METHODS if name != METHOD)
    claims = (each.override_quantization_method(checkpoint, None, hf_config=hf_config) for each in others)
    return next(filter(None, claims), checkpoint["quant_method"])


def _reader_for(checkpoint: dict[str, Any]) -> Reader:
    return reader_for(as_stored(checkpoint))
