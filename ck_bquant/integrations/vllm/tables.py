"""Embeddings and heads that the checkpoint has quantized."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from ck_bquant.checkpoints.files import Stored
from ck_bquant.integrations.vllm.linear import CkLinearMethod, Run, Shard
from ck_bquant.nn import QuantEmbedding
from ck_bquant.nn.recipe import HEAD
from ck_bquant.tensor import QuantTensor
from ck_bquant.tensor_ops.regions import cat


class CkTableMethod(CkLinearMethod):
    """Embeddings get a head as well, on the same memory, since a model may use them as one or tie one to them."""

    kind = "heads or embeddings"

    def embedding(self, layer: Any, ids: torch.Tensor) -> Any:
        return layer.ck_bquant_lookup(ids)

    def _shards(self, layer: Any) -> Iterable[Any]:
        return [None]

    def _runs(self, layer: Any, pieces: dict[Any, Stored]) -> list[Run]:
        """vLLM pads each rank's rows, and never uses the padding."""
        start, stop = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
        whole, rest = divmod(self._shape[0] - (stop - start), layer.org_vocab_size)
        return [Run(None, start, stop), *[Run(None, 0, layer.org_vocab_size)] * whole, Run(None, 0, rest)]

    def _built(self, layer: Any, pieces: dict[Any, Stored], runs: Sequence[Run]) -> torch.nn.Module:
        builder, stored, shape = self._startup.builder, pieces[None], (layer.org_vocab_size, layer.embedding_dim)
        if isinstance(layer, ParallelLMHead):
            (weight, order), (a_quant, scale) = builder.read(stored, shape)
            options: dict[str, Any] = {"a_quant": a_quant, "input_scale": scale, "input_order": order}
            return Shard(_rows_of(weight, runs), layer.bias, dtype=self._dtype, **options)
        stored.is_embedding = True
        table: Any = builder.embedding(stored, torch.nn.Embedding(*shape, device="meta"))
        layer.ck_bquant_lookup = QuantEmbedding(_rows_of(table.qweight, runs), dtype=self._dtype)
        a_quant = builder.tied_activations(self._inbox.stored(HEAD, HEAD, HEAD, self._dtype)).a_quant
        return Shard(layer.ck_bquant_lookup.qweight, a_quant=a_quant, dtype=self._dtype)


class TiedHeadMethod(QuantizeMethodBase):
    """For a head that has no tensors, beside quantized embeddings."""

    def __init__(self, table: Any) -> None:
        self._table = table

    def create_weights(self, layer: Any, *_: Any, **__: Any) -> None:
        pass

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        return layer

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return self._table.ck_bquant(x, bias)


def _rows_of(weight: QuantTensor, runs: Sequence[Run]) -> QuantTensor:
    return cat([weight[start:stop] for _, start, stop in runs])
