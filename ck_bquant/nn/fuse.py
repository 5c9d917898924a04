"""fuse: layers that share an input run as one GEMM, and keep their names, hooks and state dict keys."""

from __future__ import annotations

import itertools
import operator
import threading
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from ck_bquant.base.modes import is_tracing
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.nn import stacked
from ck_bquant.nn.convert import check_model
from ck_bquant.nn.form import is_distributed
from ck_bquant.nn.linear import QuantLinear
from ck_bquant.nn.siblings import USUAL_GROUPS
from ck_bquant.nn.watches import GraphWatch, MemoryWatch, can_watch, watch
from ck_bquant.ops.gemm import autocast
from ck_bquant.tensor import QuantTensor
from ck_bquant.tensor_ops.regions import can_stack_rows, stack_rows

MAX_COPIED_ROWS = 256
"""With more, each layer's GEMM fills a device by itself, and copying the outputs apart would only add to the time."""
# Their attention and MLPs only split the last axis of an output, so column slices serve them as well as copies.
_TAKE_SLICES = {
    f"transformers.models.{family}.modeling_{family}"
    for family in ("llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe")
}
_HOOK_ID = -1  # torch counts up from 0
_ANY_THREAD = 0


def fuse[Model: torch.nn.Module](model: Model, groups: Iterable[Sequence[str]] = USUAL_GROUPS) -> Model:
    """Makes sibling QuantLinears that share an input run as one GEMM. In place; returns `model`.

    The model's results stay the same. On any pass where that is not certain, the layers run apart.

    Args:
        model: A module that contains the layers.
        groups: Each holds the names, within one parent, of layers that share an input.
    """
    check_model(model)
    groups = list(groups) if isinstance(groups, Iterable) else [groups]
    for names in groups:
        if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names) or len(names) < 2:
            raise TypeError(f"groups holds {names!r}; expected two or more names, such as ('gate_proj', 'up_proj')")
    for parent, names in itertools.product(model.modules(), groups):
        layers = [layer for layer in map(parent._modules.get, names) if type(layer) is QuantLinear]
        if len(set(layers)) == len(names) and all(layer._group is None for layer in layers):
            _add_group(parent, FusedGroup(layers))
    return model


def takes_slices(parent: torch.nn.Module) -> bool:
    return type(parent).forward.__module__ in _TAKE_SLICES


def _add_group(parent: Any, group: FusedGroup) -> None:
    # On the parent, as a compiler takes tensors that it reaches through a module for weights, which graphs do not copy.
    vars(parent).setdefault("_fused_groups", []).append(group)
    # register_forward_hook would give each parent an id of its own, and torch.compile would then compile each apart.
    parent._forward_pre_hooks[_HOOK_ID], parent._forward_hooks[_HOOK_ID] = _open_groups, _close_groups
    parent._forward_hooks_always_called[_HOOK_ID] = True


def _open_groups(parent: Any, args: Any) -> None:
    thread, gives_slices = _thread(), takes_slices(parent)
    for group in parent._fused_groups:
        group.opened_by, group.gives_slices = thread if group.is_active else None, gives_slices


def _close_groups(parent: Any, args: Any, output: Any) -> None:
    """`output` is None after an error."""
    for group in parent._fused_groups:
        group.opened_by = None
        if (waiting := group.waiting) is not None and _is_this_thread(waiting.thread):
            group.waiting = None
            waiting.watch.end()
            if output is not None:
                group.is_active = False  # it computed what no layer could use, and is likely to do so again


class _Waiting(NamedTuple):
    watch: MemoryWatch | GraphWatch
    thread: int
    outputs: dict[int, tuple[torch.Tensor, _Operands]]
    """By position, those that have not been taken, each with what it was computed from."""


class FusedGroup:
    """During the parent's forward, the first layer to be called computes for all, and the others take their part.

    The group owns no weight. It puts the layers' buffers side by side, and uses them as one while they are still so.
    """

    layers: Sequence[QuantLinear] = ()
    is_active = False
    opened_by: int | None
    """The thread that is in the parent's forward, until it calls one of the layers."""
    waiting: _Waiting | None

    def __init__(self, layers: Sequence[QuantLinear]) -> None:
        for position, layer in enumerate(layers):
            layer._group, layer._position = self, position
        self.__setstate__({"layers": layers})

    def update(self) -> None:
        """Follows a change to any of the layers. Weights that were written in place stay where they are."""
        if not self.layers or not all("_forms" in vars(layer) for layer in self.layers) or is_tracing():
            return  # a copy that is still being restored
        weights = [layer.qweight for layer in self.layers]
        self.is_active = all(layer._group is self for layer in self.layers) and can_stack_rows(weights)
        self.forget()
        if self.is_active and self.joined_weight() is None:
            with torch.inference_mode(False):  # so that writes to them are counted
                for layer, view in zip(self.layers, stack_rows(weights), strict=True):
                    layer._hold("", view, as_it_is=True)
        self.sizes = [weight.shape[0] for weight in weights]

    def forget(self) -> None:
        self._joined: tuple[list[QuantTensor], QuantTensor | None] = [], None

    def joined_weight(self) -> QuantTensor | None:
        """The rows of all layers, if they lie side by side now and the layers do the same to their input."""
        first, weights = self.layers[0], []
        for layer in self.layers:
            if layer is not first and not _alike(layer, first):
                return None
            weights.append(layer._current("").weight)
        known, joined = self._joined
        if weights != known:
            joined = stacked.joined_view(weights)
            self._joined = weights, joined
        return joined

    def joined_bias(self, x: torch.Tensor, biases: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        """Joined for each call, since nothing tells of a change to a parameter."""
        for bias in biases:
            if bias is not None:
                parts = [x.new_zeros(n) if each is None else each for each, n in zip(biases, self.sizes, strict=True)]
                return torch.cat(parts)
        return None

    def output_of(self, layer: QuantLinear, x: torch.Tensor) -> torch.Tensor | None:
        """None if the layer is to run alone."""
        position, waiting = layer._position, self.waiting
        if self.layers[position] is not layer:  # a shallow copy, such as DataParallel makes
            return None
        if waiting is None:
            if self.opened_by is None or not _is_this_thread(self.opened_by):
                return None
            self.opened_by = None
            return self._start(position, x)
        if position not in waiting.outputs or not waiting.watch.holds_for(x):
            return None
        output, operands = waiting.outputs[position]
        if not operands.are_those_of(layer):
            return None
        del waiting.outputs[position]
        if not waiting.outputs:
            self.waiting = None
            waiting.watch.end()
        return output

    def _start(self, position: int, x: torch.Tensor) -> torch.Tensor | None:
        if not isinstance(x, torch.Tensor) or x.dtype not in ACTIVATION_DTYPES or x.ndim == 0 or not can_watch(x):
            return None
        biases, needs_grad = [layer._present_bias() for layer in self.layers], x.requires_grad
        for bias in biases:
            if bias is not None:
                if not _is_at_hand(bias, x.device):
                    return None
                needs_grad = needs_grad or bias.requires_grad
        multiply = self._differentiable_outputs if needs_grad and torch.is_grad_enabled() else self._outputs
        if (outputs := multiply(x, biases)) is None:
            return None
        others = {at: (outputs[at], _Operands(layer)) for at, layer in enumerate(self.layers) if at != position}
        self.waiting = _Waiting(watch(x), _thread(), others)
        return outputs[position]

    def _outputs(self, x: torch.Tensor, biases: list[Any]) -> Sequence[torch.Tensor] | None:
        if is_tracing():
            return self._traced_outputs(x, biases)
        must_copy = not self.gives_slices and (rows := x.shape[:-1].numel()) > 1
        if (must_copy and rows > MAX_COPIED_ROWS) or (weight := self.joined_weight()) is None:
            return None
        # Unlike a view, each of these counts its own writes, so autograd lets one be changed while it keeps another.
        outputs = (
            self.layers[0]._multiply(x, weight, self.joined_bias(x, biases)).unsafe_split_with_sizes(self.sizes, -1)
        )
        return [output.contiguous() for output in outputs] if must_copy else outputs

    def _traced_outputs(self, x: torch.Tensor, biases: list[Any]) -> Sequence[torch.Tensor] | None:
        a_quant = self.layers[0].a_quant
        for layer in self.layers:  # a graph cannot compare values
            if layer.input_scale is not None or layer.input_order is not None or layer.a_quant != a_quant:
                return None
        weights = [layer._operand("") for layer in self.layers]
        if (product := stacked.traced_linear(autocast(x), weights, self.joined_bias(x, biases), a_quant)) is None:
            return None
        outputs = product.split(self.sizes, -1)
        return outputs if self.gives_slices else [each.clone(memory_format=torch.contiguous_format) for each in outputs]

    def _differentiable_outputs(self, x: torch.Tensor, biases: list[Any]) -> Sequence[torch.Tensor] | None:
        """Autograd gets the graph that it would get from the layers apart."""
        if self.layers[0].input_order is not None or (is_tracing() and not torch.compiler.is_dynamo_compiling()):
            return None
        with torch.no_grad():
            outputs = self._outputs(x, biases)
        return outputs and [
            stacked.with_gradient(output, autocast(x), layer._operand(""), bias)
            for output, layer, bias in zip(outputs, self.layers, biases, strict=True)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {"layers": self.layers}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.layers = saved["layers"]
        # Set now, or a compiler would see a different object after the first call, and compile again.
        self.opened_by, self.waiting, self.gives_slices = None, None, False
        self.forget()
        self.update()


class _Operands:
    """What a layer would multiply by, at one moment."""

    __slots__ = ("facts", "tensors")

    def __init__(self, layer: QuantLinear) -> None:
        buffers = layer._buffers
        held = layer._present_bias(), buffers["codes"], buffers["scales"], buffers["zeros"], buffers["outer_scales"]
        self.tensors = (*held, buffers["input_scale"], buffers["input_order"])
        self.facts: list[object] = [layer.a_quant]
        if not is_tracing():  # where a write is a node of the graph
            for tensor in self.tensors:
                if tensor is not None:
                    self.facts += tensor.data_ptr(), tensor.is_inference() or tensor._version

    def are_those_of(self, layer: QuantLinear) -> bool:
        now = _Operands(layer)
        return self.facts == now.facts and all(map(operator.is_, self.tensors, now.tensors))


def _is_at_hand(bias: torch.Tensor, device: torch.device) -> bool:
    """Not while it is offloaded, sharded or freed, which may last until its own layer is called."""
    if bias.device != device or is_distributed(bias):
        return False
    return is_tracing() or bias.untyped_storage().nbytes() > 0


def _alike(layer: QuantLinear, first: QuantLinear) -> bool:
    """Whether both do the same to their input."""
    own, firsts = layer._buffers, first._buffers
    for key in ("input_scale", "input_order"):
        if own[key] is not firsts[key] and not _known_equal(own[key], firsts[key]):
            return False
    return layer.a_quant == first.a_quant


def _known_equal(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    """To compare values on a GPU would be to wait for it, and a captured graph would not compare them again."""
    if one is None or other is None or one.device != other.device:
        return False
    return one.equal(other) if one.is_cpu else one.dtype == other.dtype and one.is_set_to(other)


def _thread() -> int:
    return _ANY_THREAD if torch.compiler.is_dynamo_compiling() else threading.get_ident()


def _is_this_thread(thread: int) -> bool:
    return torch.compiler.is_dynamo_compiling() or thread in (_ANY_THREAD, threading.get_ident())
