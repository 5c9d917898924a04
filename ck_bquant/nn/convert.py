"""quantize_model: swaps a model's linear layers for QuantLinear, and says what it left."""

import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import nn

from ck_bquant.checks import check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.nn.linear import QuantLinear
from ck_bquant.quantization import quantize
from ck_bquant.scheme import Scheme, as_scheme
from ck_bquant.tensor import QuantTensor

Model = TypeVar("Model", bound=nn.Module)

_DEFAULT_SKIP = ("lm_head",)


class UnquantizedWarning(UserWarning):
    """`quantize_model` left weights as they were, though `skip` did not ask for that."""


def quantize_model(model: Model, scheme: Scheme | str, *, skip: str | Iterable[str] = _DEFAULT_SKIP) -> Model:
    """Replaces every nn.Linear, and transformers' Conv1D, by a QuantLinear. In place; returns `model`.

    Nothing is replaced until every layer has been quantized, so a failure leaves the model as it was.
    Embeddings stay dense. Any other matrix that is left is named in an UnquantizedWarning.

    Args:
        model: A module that contains the layers.
        scheme: A Scheme, or a name such as "int4_g128".
        skip: What to leave, with all that it contains. Each entry matches whole parts of a dotted name,
            anywhere in it, and may have wildcards: "lm_head", "layers.0", "*_proj".
    """
    scheme = as_scheme(scheme)
    check_model(model)
    if _linear_class(model):
        raise TypeError("model is a single layer, which cannot be replaced in place; use QuantLinear.from_linear")
    patterns = _checked_patterns(skip)

    names_of: dict[nn.Module, list[str]] = defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        names_of[module].append(name)
    wanted = {module: names for module, names in names_of.items() if not _matches(names, patterns)}

    quantized: dict[tuple[torch.Tensor, bool], QuantTensor] = {}
    layers = {
        module: _convert(module, names[0], scheme, quantized) for module, names in wanted.items() if _plain(module)
    }

    # Warnings come first because a filter may turn them into errors.
    left = [item for module in wanted if module not in layers for item in _left_in(module, wanted[module][0], scheme)]
    _warn_of([(name, reason) for name, reason in left if not _matches([name], patterns)])
    known = [*(name for names in names_of.values() for name in names), *dict(model.named_parameters())]
    if unused := [pattern for pattern in patterns if pattern not in _DEFAULT_SKIP and not _matches(known, [pattern])]:
        warnings.warn(f"skip has {unused}, which match nothing in the model", stacklevel=2)

    for module, layer in layers.items():
        for name in wanted[module]:
            parent, _, child = name.rpartition(".")
            setattr(model.get_submodule(parent), child, layer)
    return model


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")


def _checked_patterns(skip: object) -> list[str]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"skip is {skip!r}; expected names, such as ('lm_head',), or () to skip nothing")
    return [str(pattern) for pattern in patterns]


def _matches(names: Iterable[str], patterns: list[str]) -> bool:
    return any(fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names for pattern in patterns)


def _linear_class(module: nn.Module) -> type[nn.Module] | None:
    """nn.Linear or transformers' Conv1D, if `module` is one. A model that has a Conv1D has imported it."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return next((base for base in (nn.Linear, conv1d) if isinstance(module, base)), None)


def _plain(module: nn.Module) -> bool:
    """Whether this is a linear layer and nothing more, so that replacing it drops no behaviour."""
    base = _linear_class(module)
    if base is None or getattr(module.forward, "__func__", None) is not base.forward:
        return False
    return not (module._forward_hooks or module._forward_pre_hooks or module._modules)


def _convert(
    module: nn.Module, name: str, scheme: Scheme, quantized: dict[tuple[torch.Tensor, bool], QuantTensor]
) -> QuantLinear:
    """Layers that shared a weight go on sharing it, through `quantized`."""
    weight, bias = getattr(module, "weight"), getattr(module, "bias")  # noqa: B009 (untyped on nn.Module)
    check_tensor(f"{name}.weight", weight, ACTIVATION_DTYPES)
    transposed = not isinstance(module, nn.Linear)
    if (weight, transposed) not in quantized:
        quantized[weight, transposed] = quantize(weight.T if transposed else weight, scheme).preshuffle()
    return QuantLinear(quantized[weight, transposed], bias, dtype=weight.dtype).train(module.training)


def _left_in(module: nn.Module, name: str, scheme: Scheme) -> Iterator[tuple[str, str]]:
    """The names of the matrices in a module that is not replaced, each with the reason."""
    if isinstance(module, QuantLinear):
        held = module.qweight
        if (held.element, held.block, held.zeros is not None) != (scheme.element, scheme.block, scheme.zero_point):
            yield name, "already quantized in another way"
    elif _linear_class(module):
        yield name, "it has hooks, submodules or its own forward"
    elif not isinstance(module, nn.Embedding | nn.EmbeddingBag):
        for parameter_name, parameter in module.named_parameters(name, recurse=False):
            if not nn.parameter.is_lazy(parameter) and sum(size > 1 for size in parameter.shape) >= 2:
                yield parameter_name, f"a {parameter.ndim}-D parameter of {type(module).__name__}"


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
        warnings.warn(message, UnquantizedWarning, stacklevel=3)
