"""QuantEmbedding: nn.Embedding with a frozen, quantized weight."""

from __future__ import annotations

from typing import Any, Self

import torch

from ck_bquant.base.checks import check_tensor
from ck_bquant.base.modes import is_tracing
from ck_bquant.formats import ACTIVATION_DTYPES, ELEMENTS
from ck_bquant.formats.packing import Shuffle
from ck_bquant.nn.form import as_bytes
from ck_bquant.nn.matrix import MatrixHolder, check_matrix
from ck_bquant.nn.weight_view import weight_of
from ck_bquant.ops.eager.quantize import look_up
from ck_bquant.ops.quantize import quantize
from ck_bquant.ops.tracing.arguments import flat_operand, operand_from, operand_schema
from ck_bquant.ops.tracing.library import define
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor

_MAX_UNSHUFFLED_CODES = 1 << 26
"""At a time. A row is unshuffled together with its neighbours, so this bounds a call's temporary memory."""


class QuantEmbedding(MatrixHolder, torch.nn.Embedding):
    """Looks up rows of `qweight`, and dequantizes only those. A QuantLinear of the same `qweight` shares them.

    Args:
        qweight: The [num_embeddings, embedding_dim] weight. One that is already preshuffled is not copied.
        padding_idx: Kept for code that reads it. Nothing trains, so that row is looked up like any other.
        dtype: That of the output. It follows `.to()` and `.half()`.
    """

    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False

    def __init__(
        self, qweight: QuantTensor, padding_idx: int | None = None, *, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        check_matrix(qweight, "from_embedding", "[num_embeddings, embedding_dim]")
        rows = qweight.shape[0]
        if padding_idx is not None and (type(padding_idx) is not int or not -rows <= padding_idx < rows):
            raise ValueError(f"padding_idx is {padding_idx!r}; expected None or one of the {rows} rows")
        super().__init__({"": qweight}, dtype)
        self.num_embeddings, self.embedding_dim = qweight.shape
        self.padding_idx = None if padding_idx is None else padding_idx % rows

    @classmethod
    def from_embedding(cls, embedding: torch.nn.Embedding, scheme: Scheme | str) -> Self:
        """A quantized version of `embedding`, which stays as it is."""
        if getattr(type(embedding), "forward", None) is not torch.nn.Embedding.forward:
            raise TypeError(f"embedding is a {type(embedding).__name__}; expected a plain, dense nn.Embedding")
        if embedding.max_norm is not None:
            raise ValueError(f"embedding.max_norm is {embedding.max_norm}; expected None, as it rewrites the weight")
        weight = embedding.weight
        check_tensor("embedding.weight", weight, ACTIVATION_DTYPES)
        return cls(quantize(weight, scheme), embedding.padding_idx, dtype=weight.dtype).train(embedding.training)

    @property
    def weight(self) -> torch.Tensor:  # type: ignore[override]
        """A read-only dense view of `qweight` that takes no memory."""
        return weight_of(self)

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # noqa: A002 (nn.Embedding's name for it)
        weight = self._operand("")
        check_tensor("input", input, (torch.int64, torch.int32), device=weight.device)
        if is_tracing():
            return _embedding(input, *flat_operand("weight", weight), self.dtype)  # type: ignore[no-any-return]
        return _looked_up(weight, input, self.dtype)

    def extra_repr(self) -> str:
        weight = self.qweight
        return f"{super().extra_repr()}, element={weight.element}, block={weight.block}"


def _looked_up(weight: QuantTensor, ids: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if (values := look_up(weight, ids, dtype)) is not None:
        return values
    (count, columns), (block_rows, block_columns) = weight.shape, weight.block
    # index_select refuses -1 without a wait for the device. It would accept an id in the padding after the last row.
    rows = ids.flatten().long()
    rows = rows.where(rows < count, -1)
    blocks = rows // (count if block_rows == -1 else block_rows)
    grids = {
        name: as_bytes(part.detach()).index_select(0, blocks).view(part.dtype) for name, part in weight.grids().items()
    }
    if (outer := weight.outer_scales) is not None:
        grids["outer_scales"] = outer.index_select(0, rows) if weight.outer_axis == -2 else outer
    codes = _codes_of(weight, rows)
    chosen = QuantTensor(codes, **grids, element=weight.element, block=(1, block_columns), shape=(len(rows), columns))
    return chosen.dequantize(dtype).view(*ids.shape, columns)


def _codes_of(weight: QuantTensor, rows: torch.Tensor) -> torch.Tensor:
    """Plain and packed."""
    if weight.packed_axis == -2:  # blocks that run down the columns, and so does the order of the codes
        return weight.plain().data.view(torch.uint8).index_select(0, rows)
    if (shuffle := weight.shuffle) is None:
        return weight.data.view(torch.uint8).index_select(0, rows)
    run, columns = _rows_in_a_run(shuffle), weight.shape[1]
    parts = []
    for some in rows.split(max(_MAX_UNSHUFFLED_CODES // max(run * columns, 1), 1)):
        runs = shuffle.unpack(weight.data.index_select(0, some // run), len(some) * run, columns)
        places = torch.arange(0, len(some) * run, run, device=rows.device) + some % run
        parts.append(ELEMENTS[weight.element].pack(runs.index_select(0, places)))
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def _rows_in_a_run(shuffle: Shuffle) -> int:
    """A shuffle stores whole runs of rows along its first axis."""
    many = 1 << 10
    return many // shuffle.packed_shape((many, 1))[0]


def _real(ids: torch.Tensor, *arguments: Any) -> torch.Tensor:
    return _looked_up(operand_from(*arguments[:-1]), ids, arguments[-1])


def _fake(ids: torch.Tensor, *arguments: Any) -> torch.Tensor:
    *_, shape, _, dtype = arguments
    return ids.new_empty((*ids.shape, shape[1]), dtype=dtype)


_embedding = define(f"embedding(Tensor ids, {operand_schema('weight')}, ScalarType dtype) -> Tensor", _real, _fake)
