"""vLLM's linear layers, on QuantLinear."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from vllm.distributed import tensor_model_parallel_all_gather
from vllm.model_executor.layers.linear import LinearMethodBase, RowParallelLinear, UnquantizedLinearMethod

from ck_bquant.checkpoints.errors import UnsupportedError
from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.layers import Read
from ck_bquant.integrations.vllm.inbox import Inbox, vllms_parameter
from ck_bquant.integrations.vllm.names import Names
from ck_bquant.integrations.vllm.startup import Startup
from ck_bquant.integrations.vllm.versions import linear_loader
from ck_bquant.nn import QuantLinear
from ck_bquant.tensor_ops.regions import cat

_PIECE_STEP = 1 << 32
"""Between the numbers of two pieces' first rows."""


class Run(NamedTuple):
    """Neighbouring rows of one piece."""

    shard: Any
    start: int
    stop: int


class Shard(QuantLinear):
    """vLLM passes the bias with each call. The layer holds the one that it expects, so that `warm` prepares for it."""

    def forward(self, input: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:  # noqa: A002
        if bias is None and self.bias is None:
            return super().forward(input)
        return self._multiply(input, self._operand(""), bias)


class SideBySide(torch.nn.ModuleList):
    """Pieces that cannot share a GEMM, as they differ in their element or in how they take the input."""

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        out = torch.cat([shard(x) for shard in self], -1)
        return out if bias is None else out + bias


class Gathering(torch.nn.Module):
    """Act-order on several ranks. Each has whole groups of the sorted weight, whose inputs may be on any rank."""

    order: torch.Tensor

    def __init__(self, shard: Shard, order: torch.Tensor) -> None:
        super().__init__()
        self.shard = shard
        self.register_buffer("order", order)

    def forward(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return self.shard(tensor_model_parallel_all_gather(x.contiguous()).index_select(-1, self.order), bias)


class CkLinearMethod(LinearMethodBase):
    """`vllms_method` makes the method that vLLM would have chosen."""

    kind = "linear layers"

    def __init__(self, startup: Startup, names: Names, prefix: str, vllms_method: Callable[[str], Any]) -> None:
        self._startup, self._names, self._prefix, self._vllms_method = startup, names, prefix, vllms_method
        self._inbox = Inbox(startup)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._sizes = input_size_per_partition, output_partition_sizes, input_size, output_size, params_dtype
        self._shape, self._dtype = (sum(output_partition_sizes), input_size_per_partition), params_dtype
        for part, slot in self._inbox.open(layer, [""]).items():
            slot.weight_loader = partial(self._receive, part)

    def _receive(self, part: str, param: Any, loaded_weight: torch.Tensor, loaded_shard_id: Any = None) -> None:
        self._inbox.pieces[loaded_shard_id][part] = loaded_weight

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "ck_bquant"):
            return
        inbox = self._inbox
        inbox.close(layer)
        pieces = {shard: self._stored(shard) for shard in self._shards(layer)}
        runs = self._runs(layer, pieces)
        if inbox.is_dense(pieces.values()):
            self._hand_over(layer, UnquantizedLinearMethod(), "it is dense")
        else:
            try:
                built = self._built(layer, pieces, runs)
            except UnsupportedError as error:
                if self._startup.recipe:
                    raise
                self._hand_over(layer, self._vllms_method(str(error)), str(error))
            else:
                layer.ck_bquant = built
                # Attention that absorbs a projection asks this for the device, and then multiplies by an identity.
                layer.qweight = torch.empty(0, device=self._startup.device)
                self._startup.took(layer, self._prefix, built, self.kind)
        inbox.pieces.clear()

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
        return layer.ck_bquant(x, bias)

    def _shards(self, layer: Any) -> Iterable[Any]:
        if not self._startup.dummy:
            return self._inbox.pieces
        sizes = _piece_sizes(layer)
        return sizes if len(sizes) == len(self._names.of_pieces(self._prefix)) > 1 else [None]

    def _stored(self, shard: Any) -> Stored:
        name = self._names.of_piece(self._prefix, shard)
        stored = self._inbox.stored(shard, self._names.in_checkpoint(name), name, self._dtype)
        stored.scheme = self._startup.scheme_for(name, self._prefix)
        return stored

    def _runs(self, layer: Any, pieces: dict[Any, Stored]) -> list[Run]:
        """This rank's rows. The layer's own loader picks them, from the numbers of all rows."""
        rows = _numbers_for(self._shape[0], "output_dim")
        for place, shard in enumerate(pieces):
            numbers = torch.arange(_rows_in(layer, shard), device="cpu") + place * _PIECE_STEP
            layer.weight_loader(rows, numbers, *_given(shard))
        if bool((rows < 0).any()):
            found = [stored.name for stored in pieces.values()]
            raise ValueError(f"the checkpoint lacks a part of {self._prefix}; found only {found}")
        return list(_runs_of(rows, list(pieces)))

    def _built(self, layer: Any, pieces: dict[Any, Stored], runs: Sequence[Run]) -> torch.nn.Module:
        builder = self._startup.builder
        whole = {
            shard: builder.read(each, (_rows_in(layer, shard), layer.input_size)) for shard, each in pieces.items()
        }
        columns = self._columns(layer)
        weights = [whole[shard].weight.qweight[start:stop, columns] for shard, start, stop in runs]
        reads = [whole[run.shard] for run in runs]

        def shard_like(read: Read, weight: Any, bias: torch.Tensor | None) -> torch.nn.Module:
            (_, order), (a_quant, scale) = read
            shard = partial(Shard, weight, bias, a_quant=a_quant, input_scale=scale, dtype=self._dtype)
            if order is None or columns == slice(None):
                return shard(input_order=order)
            return Gathering(shard(), order[columns].int())

        if len({_way_of(read) for read in reads}) > 1:
            return SideBySide(shard_like(read, weight, None) for read, weight in zip(reads, weights, strict=True))
        is_added_later = layer.skip_bias_add or (isinstance(layer, RowParallelLinear) and layer.tp_rank > 0)
        return shard_like(reads[0], cat(weights), None if is_added_later else layer.bias)

    def _columns(self, layer: Any) -> slice:
        if self._shape[1] == layer.input_size:
            return slice(None)
        columns = _numbers_for(self._shape[1], "input_dim")
        layer.weight_loader(columns, torch.arange(layer.input_size, device="cpu"))
        return slice(int(columns[0]), int(columns[-1]) + 1)

    def _hand_over(self, layer: Any, method: Any, reason: str) -> None:
        """Loads the layer again, as vLLM would have without us."""
        layer.quant_method = method
        with self._startup.device:
            method.create_weights(layer, *self._sizes, weight_loader=linear_loader(layer, method))
        if hasattr(layer, "update_param_tp_status"):
            layer.update_param_tp_status()
        for shard, parts in self._inbox.pieces.items():
            for part, tensor in parts.items():
                if (parameter := vllms_parameter(layer, part, reason)) is not None:
                    parameter.weight_loader(parameter, tensor, *_given(shard))
        self._inbox.fill_if_dummy(layer)
        method.process_weights_after_loading(layer)
        self._startup.left(layer, self._prefix, method, reason)


def _given(shard: Any) -> tuple[Any, ...]:
    return () if shard is None else (shard,)


def _numbers_for(count: int, axis_attribute: str) -> torch.nn.Parameter:
    numbers = torch.nn.Parameter(torch.full((count,), -1, device="cpu"), requires_grad=False)
    setattr(numbers, axis_attribute, 0)
    return numbers


def _piece_sizes(layer: Any) -> dict[Any, int]:
    """The rows of each whole piece. `output_sizes` counts a head again for each rank that repeats it."""
    if not hasattr(layer, "total_num_kv_heads"):
        return dict(enumerate(getattr(layer, "output_sizes", [layer.output_size])))
    heads = layer.total_num_kv_heads
    return {"q": layer.total_num_heads * layer.head_size, "k": heads * layer.head_size, "v": heads * layer.v_head_size}


def _rows_in(layer: Any, shard: Any) -> int:
    sizes = _piece_sizes(layer)
    return sum(sizes[each] for each in (sizes if shard is None else shard if type(shard) is tuple else [shard]))


def _runs_of(numbers: torch.Tensor, shards: Sequence[Any]) -> Iterator[Run]:
    for run in numbers.tensor_split((numbers.diff() != 1).nonzero().flatten() + 1):
        place, start = divmod(int(run[0]), _PIECE_STEP)
        yield Run(shards[place], start, start + len(run))


def _way_of(read: Read) -> tuple[object, ...]:
    """Pieces share a GEMM if this is equal."""
    (weight, order), (a_quant, scale) = read
    factors = weight.outer_scales if weight.outer_axis == -1 else None
    values = (None if each is None else tuple(each.flatten().tolist()) for each in (order, scale, factors))
    return weight.element, weight.block[1], a_quant, *values
