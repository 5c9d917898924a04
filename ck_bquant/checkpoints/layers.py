"""Builds QuantLinear and QuantExperts from stored tensors."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from ck_bquant.checkpoints import grids
from ck_bquant.checkpoints.batches import Batch, UnlikeLayersError, stack_of
from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers.base import Activations, Reader, Shape, Weight
from ck_bquant.checkpoints.readers.dense import Dense, dense_weight, scheme_of
from ck_bquant.checkpoints.separate_experts import SeparateExperts, projections_of
from ck_bquant.checkpoints.strays import Strays
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.nn import QuantLinear
from ck_bquant.nn.dense_embeddings import quantized_embedding
from ck_bquant.nn.dense_experts import ExpertsLayout
from ck_bquant.nn.state import stored_weight
from ck_bquant.ops.quantize import quantize
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor
from ck_bquant.tensor_ops.regions import stack

AQuant = Scheme | Literal["checkpoint"] | None


class ExpertsShape(NamedTuple):
    experts: int
    intermediate: int
    hidden: int
    layout: ExpertsLayout
    has_bias: bool

    @property
    def is_interleaved(self) -> bool:
        return self.layout.activation.gate == "interleaved"

    @property
    def projections(self) -> tuple[str, ...]:
        """The last is down_proj. The others are in the first stack."""
        return projections_of(self.layout.activation.is_gated)

    def of(self, projection: str) -> tuple[int, int]:
        return (self.hidden, self.intermediate) if projection == "down_proj" else (self.intermediate, self.hidden)

    def joined_rows(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Those of one expert in the first stack."""
        return grids.rows_joined(parts[0], parts[1], self.is_interleaved) if parts[1:] else parts[0]


class Read(NamedTuple):
    weight: Weight
    activations: Activations


@dataclass(frozen=True)
class Builder:
    reader: Reader
    a_quant: AQuant

    @property
    def strays(self) -> Strays:
        return Strays(self.reader, follows_checkpoint=self.a_quant == "checkpoint")

    def check_dense(self, stored: Stored) -> None:
        if self.a_quant == "checkpoint":
            with _offering_a_quant():
                self.reader.check_dense(stored)

    def linear(self, stored: Stored, shape: Shape, bias: torch.Tensor | None) -> QuantLinear:
        return _as_linear(self.read(stored, shape, has_bias=bias is not None), bias, stored.dtype)

    def embedding(self, stored: Stored, module: nn.Embedding) -> nn.Module:
        weight, order = self.reader.weight(stored, (module.num_embeddings, module.embedding_dim))
        if order is not None:
            raise ValueError(f"{stored.name} has act-order; expected none in an embedding")
        self.strays.refuse_unread(stored)
        return quantized_embedding(module, weight, stored.dtype)

    def tied(self, stored: Stored, module: Any, weight: QuantTensor) -> nn.Module:
        """A linear layer or an embedding that shares `weight`."""
        self.strays.refuse_unread(stored, has_bias=getattr(module, "bias", None) is not None)
        if stored.is_embedding:
            return quantized_embedding(module, weight.to(stored.device), stored.dtype)
        inputs = self.tied_activations(stored)
        return _as_linear(Read(Weight(weight.to(stored.device)), inputs), module.bias, stored.dtype)

    def tied_activations(self, stored: Stored) -> Activations:
        with _offering_a_quant():
            return self.reader.tied_activations(stored) if self.a_quant == "checkpoint" else Activations(self.a_quant)

    def stacked_experts(
        self, gate_up: Stored, down: Stored, shape: ExpertsShape, biases: Sequence[torch.Tensor | None]
    ) -> nn.Module:
        """From a checkpoint that has each projection of all experts in one tensor."""
        rows = len(shape.projections[:-1]) * shape.intermediate
        first = self.read(gate_up, (shape.experts, rows, shape.hidden))
        second = self.read(down, (shape.experts, shape.hidden, shape.intermediate))
        if not _run_together([first, second]) or first.activations.input_scale is not None:
            raise ValueError(f"{down.name} has static or mixed activation schemes, which a stack cannot; pass a_quant")
        weights = first.weight.qweight, second.weight.qweight
        return shape.layout.quantized(weights, biases, first.activations.a_quant, down.dtype)

    def listed_experts(self, stored: Mapping[tuple[int, str], Stored], shape: ExpertsShape) -> nn.Module:
        """From a checkpoint that has each expert's projections as linear layers."""
        dtype, indices = stored[0, "down_proj"].dtype, range(shape.experts)
        bias = {
            key: each.take("bias", ACTIVATION_DTYPES, shape.of(key[1])[:1]).to(dtype)
            for key, each in stored.items()
            if shape.has_bias
        }
        with suppress(TypeError, ValueError):  # one at a time, they are either read or refused by name
            return self._in_batches(stored, shape, _stacked_biases(bias, shape))
        if isinstance(self.reader, Dense):
            weights = _quantized_experts(stored, shape)
            for each in stored.values():
                self.strays.refuse_unread(each)
            a_quant = self._activations(stored[0, "down_proj"]).a_quant
            return shape.layout.quantized(weights, _stacked_biases(bias, shape), a_quant, dtype)
        read = {key: self.read(each, shape.of(key[1])) for key, each in stored.items() if self._is_quantized(each)}
        if len(read) == len(stored) and _can_stack(read, shape):
            return _stacked_experts(read, bias, shape, dtype)
        layers = {
            key: _as_linear(read.pop(key), bias.get(key), dtype)
            if key in read
            else self._dense_linear(each, shape.of(key[1]), bias.get(key))
            for key, each in stored.items()
        }
        experts = [{name: layers[index, name] for name in shape.projections} for index in indices]
        return shape.layout.adapted(SeparateExperts(experts, shape.layout.activation))

    def _in_batches(
        self, stored: Mapping[tuple[int, str], Stored], shape: ExpertsShape, biases: Sequence[torch.Tensor | None]
    ) -> nn.Module:
        ways: set[tuple[Scheme | None, bool]] = set()

        def read(input_scales: list[torch.Tensor], batch: Batch) -> QuantTensor:
            (weight, order), (a_quant, scale) = self.read(batch, batch.shape)
            batch.check_all_taken()
            ways.add((a_quant, scale is None))
            if order is not None or len(ways) > 1:
                raise UnlikeLayersError
            input_scales += [] if scale is None else [scale.flatten()]
            return weight

        def stacked(names: Sequence[str]) -> tuple[QuantTensor, torch.Tensor | None]:
            experts = [[stored[index, name] for name in names] for index in range(shape.experts)]
            rules = [self.reader.rule_for(layer) for expert in experts for layer in expert]
            if shape.is_interleaved or rules.count(rules[0]) < len(rules):
                raise UnlikeLayersError
            found: list[torch.Tensor] = []
            weight = stack_of(experts, shape.of(names[0]), partial(read, found))
            return weight, _shared_by_projections(torch.cat(found), shape.experts, len(names)) if found else None

        (gate_up, first), (down, second) = stacked(shape.projections[:-1]), stacked(shape.projections[-1:])
        scales = None if first is None or second is None else (first, second)
        return _experts_of((gate_up, down), biases, ways.pop()[0], scales, shape, stored[0, "down_proj"].dtype)

    def _is_quantized(self, stored: Stored) -> bool:
        """A layer with no tensors counts too, so that its reader names what is missing."""
        return self.reader.reads(stored) or "weight" not in stored

    def read(self, stored: Stored, shape: Shape, has_bias: bool = False) -> Read:
        read = Read(self.reader.weight(stored, shape), self._activations(stored))
        self.strays.refuse_unread(stored, has_bias)
        return read

    def _activations(self, stored: Stored) -> Activations:
        if self.a_quant != "checkpoint":
            return Activations(self.a_quant)
        with _offering_a_quant():
            return self.reader.activations(stored)

    def _dense_linear(self, stored: Stored, shape: tuple[int, int], bias: torch.Tensor | None) -> nn.Linear:
        layer = nn.Linear(shape[1], shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(dense_weight(stored, shape))
        if bias is not None:
            layer.bias = nn.Parameter(bias)
        self.strays.refuse_unread(stored)
        return layer


@contextmanager
def _offering_a_quant() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise type(error)(f"{error}. With a_quant=None, activations are not quantized") from error


def _as_linear(read: Read, bias: torch.Tensor | None, dtype: torch.dtype) -> QuantLinear:
    (qweight, input_order), (a_quant, input_scale) = read
    return QuantLinear(qweight, bias, a_quant=a_quant, input_scale=input_scale, input_order=input_order, dtype=dtype)


def _stacked_experts(
    read: dict[tuple[int, str], Read],
    bias: Mapping[tuple[int, str], torch.Tensor],
    shape: ExpertsShape,
    dtype: torch.dtype,
) -> nn.Module:
    a_quant, scale = read[0, "down_proj"].activations
    scales = None if scale is None else (_input_scales(read, shape, "up_proj"), _input_scales(read, shape, "down_proj"))
    return _experts_of(_stacks(read, shape), _stacked_biases(bias, shape), a_quant, scales, shape, dtype)


def _shared_by_projections(input_scales: torch.Tensor, experts: int, projections: int) -> torch.Tensor:
    """Gate and up are one GEMM, with one input."""
    if len(input_scales) != experts * projections or input_scales.view(experts, -1).diff().any():
        raise UnlikeLayersError
    return input_scales[::projections].contiguous()


def _experts_of(
    weights: Sequence[QuantTensor],
    biases: Sequence[torch.Tensor | None],
    a_quant: Scheme | None,
    scales: tuple[torch.Tensor, torch.Tensor] | None,
    shape: ExpertsShape,
    dtype: torch.dtype,
) -> nn.Module:
    experts = shape.layout.quantized(weights, biases, a_quant, dtype, scales)
    if scales:
        experts.register_load_state_dict_pre_hook(partial(_stack_listed_state, shape))
    return experts


def _stacked_biases(bias: Mapping[tuple[int, str], torch.Tensor], shape: ExpertsShape) -> list[torch.Tensor | None]:
    if not shape.has_bias:
        return [None, None]
    indices = range(shape.experts)
    firsts = [shape.joined_rows([bias[index, name] for name in shape.projections[:-1]]) for index in indices]
    return [torch.stack(firsts), torch.stack([bias[index, "down_proj"] for index in indices])]


def _stack_listed_state(shape: ExpertsShape, experts: Any, state: dict[str, Any], prefix: str, *rest: Any) -> None:
    """State dicts of release 0.1.0 have experts with static scales as linear layers. Others pass unchanged."""
    starts = {(at, name): f"{prefix}{at}.{name}." for at in range(shape.experts) for name in shape.projections}
    needed = ("codes", "scales", "format", "input_scale", *["bias"] * shape.has_bias)
    if not all(start + key in state for start in starts.values() for key in needed):
        return
    layers = {
        at: {key: state[start + key] for key in (*needed, "zeros") if start + key in state}
        for at, start in starts.items()
    }
    read = {
        at: Read(Weight(stored_weight(each), None), Activations(experts.a_quant, each["input_scale"]))
        for at, each in layers.items()
    }
    if _can_stack(read, shape):
        bias = {at: each["bias"] for at, each in layers.items() if shape.has_bias}
        state.update(_stacked_experts(read, bias, shape, experts.dtype).state_dict(prefix=prefix))
        for at, each in layers.items():
            for key in each:
                del state[starts[at] + key]


def _run_together(layers: Sequence[Read]) -> bool:
    """Whether all take their inputs in the same way."""
    ways = {(each.activations.a_quant, each.activations.input_scale is None) for each in layers}
    return len(ways) == 1 and all(
        each.weight.input_order is None and each.weight.qweight.outer_axis != -1 for each in layers
    )


def _can_stack(read: Mapping[tuple[int, str], Read], shape: ExpertsShape) -> bool:
    weights = [(name == "down_proj", each.weight.qweight) for (_, name), each in read.items()]
    formats = {(is_down, weight.element, weight.block, weight.scales.dtype) for is_down, weight in weights}
    if len(formats) != 2 or not _run_together(list(read.values())):
        return False
    # Gate and up are one GEMM, with one input.
    is_static = read[0, "down_proj"].activations.input_scale is not None
    return not is_static or _input_scales(read, shape, shape.projections[0]).equal(
        _input_scales(read, shape, "up_proj")
    )


def _input_scales(read: Mapping[tuple[int, str], Read], shape: ExpertsShape, projection: str) -> torch.Tensor:
    scales = (read[index, projection].activations.input_scale for index in range(shape.experts))
    return torch.cat([scale.reshape(1) for scale in scales if scale is not None])


def _stacks(read: dict[tuple[int, str], Read], shape: ExpertsShape) -> tuple[QuantTensor, QuantTensor]:
    """Empties `read` as it goes, so that no weight is held three times."""

    def take(index: int, name: str) -> QuantTensor:
        return read.pop((index, name)).weight.qweight

    def first(index: int) -> QuantTensor:
        if "gate_proj" not in shape.projections:
            return take(index, "up_proj")
        return grids.joined(take(index, "gate_proj"), take(index, "up_proj"), shape.is_interleaved)

    indices = range(shape.experts)
    return stack(list(map(first, indices))), stack([take(index, "down_proj") for index in indices])


def _quantized_experts(
    stored: Mapping[tuple[int, str], Stored], shape: ExpertsShape
) -> tuple[QuantTensor, QuantTensor]:
    """Gate and up are joined first, so that blocks fall where `quantize_model` puts them."""
    gate_ups, downs = [], []
    for index in range(shape.experts):
        *firsts, down = (dense_weight(stored[index, name], shape.of(name)) for name in shape.projections)
        gate_ups.append(quantize(shape.joined_rows(firsts), scheme_of(stored[index, "up_proj"])))
        downs.append(quantize(down, scheme_of(stored[index, "down_proj"])))
    return stack(gate_ups), stack(downs)
