"""quantize_model: swaps a model's linear layers and experts for quantized ones, and says what it left."""

import re
import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from ck_bquant.base.checks import check_finite, check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.nn.dense_embeddings import is_plain_embedding, quantized_embedding
from ck_bquant.nn.dense_experts import experts_layout, skip_presorting
from ck_bquant.nn.dense_linears import is_plain_linear, linear_class
from ck_bquant.nn.holder import WeightHolder, as_held
from ck_bquant.nn.linear import QuantLinear
from ck_bquant.nn.peft_adapters import needed_dense
from ck_bquant.nn.recipe import DEFAULT_SKIP, Choices, Recipe, Schemes, Skip, quantized_weights
from ck_bquant.nn.siblings import quantize_beside, sibling_names
from ck_bquant.nn.tied_names import release_ties
from ck_bquant.plan.validation import optional_scheme
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor


class UnquantizedWarning(UserWarning):
    """`quantize_model` left weights as they were, though `skip` did not ask for that."""


def quantize_model[Model: nn.Module](
    model: Model, scheme: Schemes, *, a_quant: Scheme | str | None = None, skip: Skip = DEFAULT_SKIP
) -> Model:
    """Replaces every nn.Linear, and transformers' Conv1D and experts, by a quantized layer. In place; returns `model`.

    Nothing is replaced until every layer has been quantized, so a failure leaves the model as it was.
    MoE routers and PEFT's adapters stay dense. Any other matrix that has a scheme and is left is named in an
    UnquantizedWarning.

    Args:
        model: A module that contains the layers.
        scheme: A Scheme, a name such as "int4_g128", or one for each pattern as in `skip`, where the first match
            counts: {"*.down_proj": "int8_row", "*": "int4_g128"}. An embedding needs a pattern that names it.
        a_quant: Makes each new layer quantize its inputs.
        skip: What to leave, with all that it contains. Each entry matches whole parts of a dotted name,
            anywhere in it, and may have wildcards: "layers.0", "*_proj". In any model, "lm_head" is the head and
            "embed_tokens" the token embeddings. The default is the head, unless a pattern of `scheme` names it.
    """
    recipe, a_quant = Recipe.checked(scheme, skip), optional_scheme("a_quant", a_quant)
    check_model(model)
    if linear_class(model):
        raise TypeError("model is a single layer, which cannot be replaced in place; use QuantLinear.from_linear")
    if experts_layout(model):
        raise TypeError("model is a single module of experts, which cannot be replaced in place; expected its parent")
    convert(model, recipe, a_quant)
    return model


def convert(model: nn.Module, recipe: Recipe, a_quant: Scheme | None, kept: Collection[nn.Module] = ()) -> None:
    """`quantize_model` for checked arguments. It passes over the modules in `kept` in silence."""
    choices = Choices(recipe, model)
    converter = _Converter(choices, a_quant, needed_dense(model))
    modules = [module for module in choices.names if module not in kept]
    layers = {module: layer for module in modules if (layer := converter.replacement(module)) is not None}

    # Warnings come first because a filter may turn them into errors.
    _warn_of([item for module in modules if module not in layers for item in converter.left_in(module)])
    for argument, patterns in choices.unused().items():
        if patterns:
            warnings.warn(f"{argument} has {patterns}, which match nothing in the model", stacklevel=3)

    release_ties(model, {f"{name}.weight" for module in layers for name in choices.names[module]})
    for module, layer in layers.items():
        for name in choices.names[module]:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, layer.train(module.training))
            skip_presorting(model.get_submodule(parent))


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


class _Converter:
    def __init__(self, choices: Choices, a_quant: Scheme | None, adapted: set[nn.Module]) -> None:
        self._choices, self._a_quant, self._adapted = choices, a_quant, adapted
        self._modules = {name: module for module, names in choices.names.items() for name in names}
        # So that layers that shared a weight go on sharing it.
        self._quantized: dict[tuple[torch.Tensor, bool, Scheme | None], QuantTensor] = {}

    def replacement(self, module: Any) -> nn.Module | None:
        if module in self._adapted:
            return None
        if is_plain_linear(module) and self._choices.has_schemes(module, ["weight"]):
            weight = self._weight(module, "weight", is_transposed=not isinstance(module, nn.Linear))
            return QuantLinear(weight, module.bias, a_quant=self._a_quant, dtype=module.weight.dtype)
        if isinstance(module, nn.Embedding) and self._choices.has_schemes(module, ["weight"]):
            if not is_plain_embedding(module):
                return None
            return quantized_embedding(module, self._weight(module, "weight", is_transposed=False), module.weight.dtype)
        if (layout := experts_layout(module)) and self._choices.has_schemes(module, layout.stacks):
            weights = [self._weight(module, stack, layout.is_transposed) for stack in layout.stacks]
            biases = [getattr(module, bias, None) for bias in layout.biases]
            return layout.quantized(weights, biases, self._a_quant, module.down_proj.dtype)
        return None

    def left_in(self, module: nn.Module) -> Iterator[tuple[str, str]]:
        """The names of the matrices that have a scheme in a module that is not replaced, each with the reason."""
        name, choices = self._choices.names[module][0], self._choices
        if isinstance(module, WeightHolder):
            if any(self._differs(module, *held) for held in quantized_weights(module).items()):
                yield name, "already quantized in another way"
        elif linear_class(module):
            if choices.has_schemes(module, ["weight"]):
                does_more = "it has hooks, submodules or a forward that does more than multiply"
                yield name, "its adapter needs a dense weight" if is_plain_linear(module) else does_more
        elif layout := experts_layout(module):
            if not any(choices.is_skipped(module, stack) for stack in layout.stacks) and any(
                choices.scheme_of(module, stack) for stack in layout.stacks
            ):
                yield name, f"scheme matches only one of {' and '.join(layout.stacks)}"
        else:
            for key, parameter in module.named_parameters(recurse=False):
                is_matrix = not nn.parameter.is_lazy(parameter) and sum(size > 1 for size in parameter.shape) >= 2
                if is_matrix and choices.has_schemes(module, [key]):
                    yield f"{name}.{key}".lstrip("."), f"a {parameter.ndim}-D parameter of {type(module).__name__}"

    def _differs(self, layer: Any, parameter: str, held: QuantTensor) -> bool:
        if (scheme := self._choices.scheme_of(layer, parameter)) is None:
            return False
        has = held.element, held.block, held.zeros is not None, held.outer_scales is not None
        has_other_inputs = self._a_quant not in (None, getattr(layer, "a_quant", self._a_quant))
        return has != (scheme.element, scheme.block, scheme.zero_point, scheme.outer_scale) or has_other_inputs

    def _weight(self, module: nn.Module, parameter: str, is_transposed: bool) -> QuantTensor:
        name, weight = f"{self._choices.names[module][0]}.{parameter}", getattr(module, parameter)
        check_tensor(name, weight, ACTIVATION_DTYPES)
        scheme = self._choices.scheme_of(module, parameter)
        assert scheme is not None
        if (key := (weight, is_transposed, scheme)) not in self._quantized:
            check_finite(name, weight)
            values = weight.mT if is_transposed else weight
            self._quantized[key] = as_held(quantize_beside(values, scheme, self._siblings_of(module, scheme)))
        return self._quantized[key]

    def _siblings_of(self, module: nn.Module, scheme: Scheme) -> Iterator[torch.Tensor]:
        for name in sibling_names(self._choices.names[module][0]):
            other: Any = self._modules.get(name)
            if other is not None and is_plain_linear(other) and self._choices.scheme_of(other, "weight") == scheme:
                yield other.weight


def _warn_of(left: list[tuple[str, str]]) -> None:
    alike: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, reason in left:
        alike[re.sub(r"\b\d+\b", "*", name), reason].append(name)
    lines = [
        f"\n  {names[0] if len(names) == 1 else f'{pattern} ({len(names)} of them)'}: {reason}"
        for (pattern, reason), names in alike.items()
    ]
    if lines:
        message = f"quantize_model left these as they were (name them in skip to accept that):{''.join(lines)}"
        warnings.warn(message, UnquantizedWarning, stacklevel=4)
