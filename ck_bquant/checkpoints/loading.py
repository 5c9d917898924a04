"""The quantized half of loading: which layers to take from transformers, and putting them in afterwards."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.utils import logging

from ck_bquant.base.pages import release_free_pages
from ck_bquant.checkpoints.files import Files, Stored
from ck_bquant.checkpoints.layers import Builder, ExpertsShape
from ck_bquant.checkpoints.names import Index
from ck_bquant.checkpoints.readers.base import swapped
from ck_bquant.nn.dense_embeddings import is_plain_embedding
from ck_bquant.nn.dense_experts import experts_layout, skip_presorting
from ck_bquant.nn.dense_linears import is_plain_linear
from ck_bquant.nn.recipe import Choices, Recipe
from ck_bquant.nn.siblings import sibling_names
from ck_bquant.nn.tied_names import release_ties

_RESERVED = "reserved_for_quantized_weights"


@dataclass
class _Pending:
    """A module that transformers loads without `parameters`, and that `build` then replaces."""

    name: str
    module: nn.Module
    parameters: Sequence[str]
    stored: Sequence[Stored]
    build: Callable[[], nn.Module]


class Loader:
    """transformers loads what stays dense between `withhold` and `fill`, and never reads a quantized layer."""

    def __init__(
        self, model: Any, files: Files, transforms: Sequence[Any], builder: Builder, recipe: Recipe | None
    ) -> None:
        """`recipe` is for a dense checkpoint."""
        self._model, self._files, self._builder = model, files, builder
        self._choices = recipe and Choices(recipe, model)
        self._index = Index(model, files, transforms)
        self._quantizes = recipe is not None
        self._tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._pending = list(self._find())
        self._pending += list(self._tied_to_embeddings())
        self._introduce_siblings()
        self._refuse_the_rest()
        self._check_dense_layers()
        builder.strays.refuse_nested(self._index.homeless_keys(), (layer.stored for layer in self._pending))
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def withhold(self) -> None:
        model, reader = self._model, self._builder.reader
        release_ties(model, {f"{layer.name}.{name}" for layer in self._pending for name in layer.parameters})
        for layer in self._pending:
            for name in layer.parameters:
                # A plain attribute is not loaded, and is still there for code that initializes a parent module.
                stand_in = getattr(layer.module, name).detach()
                delattr(layer.module, name)
                setattr(layer.module, name, stand_in)
            # device_map="auto" counts this buffer, and transformers puts it on the device that the layer goes to.
            size = sum(reader.loaded_bytes(stored) for stored in layer.stored if stored.keys)
            layer.module.register_buffer(_RESERVED, torch.empty(size, dtype=torch.uint8, device="meta"), False)
        if self._pending:
            # They are checked when they are read. The names that transformers reports have been through its renaming.
            names = "|".join(
                re.escape(layer.name.removeprefix(f"{model.base_model_prefix}.")) for layer in self._pending
            )
            ignored = model._keys_to_ignore_on_load_unexpected or ()
            model._keys_to_ignore_on_load_unexpected = {*ignored, rf"(^|\.)({names})\."}

    def fill(self) -> None:
        model = self._model
        for name, tensor in model.state_dict().items():
            # With a quantizer, some releases of transformers take a tensor of any shape.
            if tensor.shape != self._shapes.get(name, tensor.shape):
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {tuple(self._shapes[name])}")
        dtypes = model._get_dtype_plan(model.config.dtype)
        for layer in logging.tqdm(self._pending, desc="Quantizing" if self._quantizes else "Loading quantized layers"):
            device = layer.module.get_buffer(_RESERVED).device
            delattr(layer.module, _RESERVED)
            dtype = next((dtype for part, dtype in dtypes.items() if part in layer.name), model.config.dtype)
            for stored in layer.stored:
                stored.device, stored.dtype = device, dtype
            built = layer.build().eval()
            if hook := getattr(layer.module, "_hf_hook", None):  # moves inputs, in a model that spans several devices
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(built, hook)
            model.set_submodule(layer.name, built)
            skip_presorting(model.get_submodule(layer.name.rpartition(".")[0]))
            # glibc would keep each layer's temporaries, in holes between the weights, and double the resident memory.
            release_free_pages()

    def _find(self) -> Iterator[_Pending]:
        for name, module in self._model.named_modules(remove_duplicate=False):
            layer = self._linear(name, module) or self._embedding(name, module) or self._experts(name, module)
            if layer and any(map(self._builder.reader.reads, layer.stored)) and self._is_taken_now(layer):
                yield layer

    def _is_taken_now(self, layer: _Pending) -> bool:
        """quantize_model deals with shared weights afterwards, and with anything else that is passed over here."""
        if not self._choices:
            return True
        is_tied = any(f"{layer.name}.{parameter}" in self._tied for parameter in layer.parameters)
        return not is_tied and all(stored.scheme for stored in layer.stored)

    def _introduce_siblings(self) -> None:
        linears = {each.name: each.stored[0] for each in self._pending if self._quantizes and len(each.stored) == 1}
        for name, stored in linears.items():
            others = (linears[each] for each in sibling_names(name) if each in linears)
            stored.siblings = [each for each in others if each.scheme == stored.scheme]

    def _give_scheme(self, stored: Stored, module: nn.Module, parameter: str) -> None:
        stored.scheme = self._choices.scheme_of(module, parameter) if self._choices else None

    def _linear(self, name: str, module: Any) -> _Pending | None:
        if not (stored := self._index.whole.get(f"{name}.weight")) or not is_plain_linear(module):
            return None
        self._give_scheme(stored, module, "weight")
        stored.is_transposed = not isinstance(module, nn.Linear)
        shape = swapped(module.weight.shape) if stored.is_transposed else tuple(module.weight.shape)
        return _Pending(name, module, ["weight"], [stored], lambda: self._builder.linear(stored, shape, module.bias))

    def _embedding(self, name: str, module: Any) -> _Pending | None:
        stored = self._index.whole.get(f"{name}.weight")
        if not (stored and self._builder.reader.has_embeddings and is_plain_embedding(module)):
            return None
        self._give_scheme(stored, module, "weight")
        stored.is_embedding = True
        return _Pending(name, module, ["weight"], [stored], partial(self._builder.embedding, stored, module))

    def _tied_to_embeddings(self) -> Iterator[_Pending]:
        """The layers that have no weight in the files, as they share a quantized embedding's."""
        taken = {f"{layer.name}.weight": layer for layer in self._pending}
        for target, source in self._model.all_tied_weights_keys.items():
            if target in taken or source not in taken or not taken[source].stored[0].is_embedding:
                continue
            name = target.removesuffix(".weight")
            module, stored = self._model.get_submodule(name), self._index.whole.get(target)
            stored = stored or Stored(self._files, name, {}, name)
            stored.is_embedding = is_plain_embedding(module)
            if "weight" not in stored and (stored.is_embedding or is_plain_linear(module)):
                yield _Pending(name, module, ["weight"], [stored], partial(self._share, stored, module, taken[source]))

    def _share(self, stored: Stored, module: nn.Module, source: _Pending) -> nn.Module:
        return self._builder.tied(stored, module, self._model.get_submodule(source.name).qweight)

    def _experts(self, name: str, module: Any) -> _Pending | None:
        if not (layout := experts_layout(module)):
            return None
        experts, hidden, intermediate = (
            swapped(module.down_proj.shape) if layout.is_transposed else module.down_proj.shape
        )
        has_bias = getattr(module, layout.biases[0], None) is not None
        shape = ExpertsShape(experts, intermediate, hidden, layout, has_bias)

        if name in self._index.per_expert:
            listed = self._every_expert(name, shape)
            for (_, projection), stored in listed.items():
                self._give_scheme(stored, module, layout.stacks[projection == "down_proj"])
            parameters = layout.stacks + layout.biases if has_bias else layout.stacks
            build = partial(self._builder.listed_experts, listed, shape)
            return _Pending(name, module, parameters, list(listed.values()), build)

        gate_up, down = (self._index.whole.get(f"{name}.{stack}") for stack in layout.stacks)
        if not gate_up or not down:
            return None
        for stack, parameter in zip((gate_up, down), layout.stacks, strict=True):
            self._give_scheme(stack, module, parameter)
            stack.is_transposed ^= layout.is_transposed

        def build_stacked() -> nn.Module:
            biases = [getattr(module, bias, None) for bias in layout.biases]
            return self._builder.stacked_experts(gate_up, down, shape, biases)

        return _Pending(name, module, layout.stacks, [gate_up, down], build_stacked)

    def _every_expert(self, name: str, shape: ExpertsShape) -> dict[tuple[int, str], Stored]:
        """An expert that the files lack has no tensors, so reading it fails with its name."""
        found, count = self._index.per_expert[name], shape.experts
        for (index, projection), stored in found.items():
            if projection not in shape.projections:
                raise ValueError(f"the checkpoint has {stored.name}; expected experts without a gate")
            if index >= count:
                raise ValueError(f"the checkpoint has {stored.name}; expected only {count} experts")
        stored_names = {projection: stored.name.rsplit(".", 2) for (_, projection), stored in found.items()}

        def absent(index: int, projection: str) -> Stored:
            parent, _, child = stored_names.get(projection, (name, "", projection))
            return Stored(self._files, f"{parent}.{index}.{child}", {}, f"{name}.{index}.{projection}")

        return {(i, each): found.get((i, each)) or absent(i, each) for i in range(count) for each in shape.projections}

    def _check_dense_layers(self) -> None:
        linears = (name for name, module in self._model.named_modules() if isinstance(module, nn.Linear))
        experts = (stored for group in self._index.per_expert.values() for stored in group.values())
        for stored in (*(self._index.whole.get(f"{name}.weight") for name in linears), *experts):
            if stored and not self._builder.reader.reads(stored):
                self._builder.check_dense(stored)

    def _refuse_the_rest(self) -> None:
        """transformers would cast these codes to floats, or drop their scales."""
        index, state = self._index, self._model.state_dict()
        taken = {id(stored) for layer in self._pending for stored in layer.stored}
        floats = [stored for name, stored in index.whole.items() if state[name].is_floating_point()]
        for stored in (
            *floats,
            *index.others,
            *(each for group in index.per_expert.values() for each in group.values()),
        ):
            if id(stored) in taken:
                continue
            if not self._quantizes and self._builder.reader.reads(stored):
                raise ValueError(
                    f"{stored.name} is quantized, which is not supported for this kind of module; "
                    "expected only linear layers, embeddings and experts that transformers loads as they are stored"
                )
