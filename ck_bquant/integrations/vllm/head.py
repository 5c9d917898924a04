"""The head, quantized on request. vLLM loads it as a dense one, and so cuts it for this rank and ties it."""

from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod

from ck_bquant.base.checks import check_finite
from ck_bquant.integrations.vllm.linear import Shard
from ck_bquant.integrations.vllm.startup import Startup
from ck_bquant.ops.quantize import quantize
from ck_bquant.scheme import Scheme


class CkHeadMethod(QuantizeMethodBase):
    """Also for tied embeddings, which a model that makes no head of its own uses as one. Lookups stay dense."""

    def __init__(self, startup: Startup, prefix: str, scheme: Scheme) -> None:
        self._startup, self._prefix, self._scheme, self._dense = startup, prefix, scheme, UnquantizedEmbeddingMethod()

    def create_weights(self, layer: Any, *arguments: Any, **options: Any) -> None:
        self._dense.create_weights(layer, *arguments, **options)
        self._startup.expect(layer)
        self._startup.heads.append(isinstance(layer, ParallelLMHead))

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        if getattr(embed_tokens, "weight", layer.weight.new_empty(0)).shape != layer.weight.shape:
            raise ValueError(
                f"additional_config has a head; expected none, as {self._prefix} is tied to no dense table"
            )
        return self._dense.tie_weights(layer, embed_tokens)

    def process_weights_after_loading(self, layer: Any) -> None:
        startup, is_own = self._startup, isinstance(layer, ParallelLMHead)
        if not is_own and any(startup.heads):
            layer.quant_method = self._dense
            self._dense.process_weights_after_loading(layer)
            startup.left(layer, self._prefix, self._dense, "the model has a head besides")
        elif not hasattr(layer, "ck_bquant"):
            dense = layer.weight.data
            check_finite(f"{self._prefix}.weight", dense)
            a_quant = None if startup.builder.a_quant == "checkpoint" else startup.builder.a_quant
            bias = getattr(layer, "bias", None)
            layer.ck_bquant = Shard(quantize(dense, self._scheme), bias, a_quant=a_quant, dtype=dense.dtype)
            if is_own:
                del layer.weight
            startup.took(layer, self._prefix, layer.ck_bquant, "heads")

    def embedding(self, layer: Any, ids: torch.Tensor) -> Any:
        return self._dense.embedding(layer, ids)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return layer.ck_bquant(x, bias)
