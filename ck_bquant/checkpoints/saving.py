"""A model with quantized layers as a compressed-tensors checkpoint: its state dict and its quantization_config."""

import copy
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming

from ck_bquant.checkpoints import grids
from ck_bquant.checkpoints.layers import is_interleaved
from ck_bquant.checkpoints.names import stored_projections
from ck_bquant.checkpoints.separate_experts import PROJECTIONS, SeparateExperts
from ck_bquant.checkpoints.writer import check_writable, written
from ck_bquant.nn import QuantExperts, QuantLinear
from ck_bquant.nn.holder import WeightHolder
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor


class _Linear(NamedTuple):
    """One linear layer of the checkpoint."""

    name: str
    weight: QuantTensor | torch.Tensor
    bias: torch.Tensor | None
    a_quant: Scheme | None = None
    input_scale: torch.Tensor | None = None


def check_savable(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, WeightHolder) and type(module) not in (QuantLinear, QuantExperts):
            raise ValueError(f"{name} is a {type(module).__name__}; expected whole QuantLinear and QuantExperts layers")
        if isinstance(module, QuantLinear):
            check_writable(name, module.qweight, module.a_quant, module.input_order)
        elif isinstance(module, QuantExperts):
            for weight in (module.gate_up, module.down):
                check_writable(name, weight, module.a_quant, None)


def prepare(model: Any) -> dict[str, torch.Tensor]:
    """Gives `model` the quantization_config to save, and returns the tensors, by the model's names."""
    transforms = _transforms(model)
    layers = dict(_outermost(model, ""))
    state = {key: tensor for key, tensor in model.state_dict().items() if not _parents(key) & layers.keys()}
    dense = [name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, nn.Linear)]
    targets: dict[str, list[str]] = defaultdict(list)
    for name, module in layers.items():
        for layer in _linears(name, module, transforms):
            if isinstance(layer.weight, QuantTensor):
                group, tensors = written(layer.weight, layer.a_quant, layer.input_scale)
                targets[json.dumps(group)].append(layer.name)
            else:
                tensors = {"weight": layer.weight.detach()}
                dense.append(layer.name)
            if layer.bias is not None:
                tensors["bias"] = layer.bias.detach().to("cpu", copy=True).contiguous()
            state.update({f"{layer.name}.{part}": tensor for part, tensor in tensors.items()})

    # transformers undoes its conversions as it saves. One that cuts or joins weights would garble codes and scales.
    weights = [f"{name}.weight" for name, module in layers.items() if isinstance(module, QuantLinear)]
    model._weight_conversions = [each for each in transforms if not _converts_any(each, weights)]
    _configure(model, _config(targets, dense, transforms) if targets else None, weights)
    return state


def _transforms(model: Any) -> list[Any]:
    """Those that save_pretrained would undo."""
    if (used := getattr(model, "_weight_conversions", None)) is not None:
        return list(used)
    return [
        each for each in get_model_conversion_mapping(model, add_legacy=False) if not isinstance(each, PrefixChange)
    ]


def _converts_any(transform: Any, keys: list[str]) -> bool:
    if not isinstance(transform, WeightConverter):
        return False
    reverse = transform.reverse_transform()
    return any(reverse.rename_source_key(key)[1] for key in keys)


def _outermost(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    if isinstance(module, QuantLinear | QuantExperts | SeparateExperts):
        yield name, module
        return
    for child_name, child in module._modules.items():
        if child is not None:
            yield from _outermost(child, f"{name}.{child_name}" if name else child_name)


def _parents(key: str) -> set[str]:
    return {key[:index] for index, letter in enumerate(key) if letter == "."}


def _linears(name: str, module: Any, transforms: list[Any]) -> Iterator[_Linear]:
    if isinstance(module, QuantLinear):
        yield _Linear(name, module.qweight, module.bias, module.a_quant, module.input_scale)
    elif isinstance(module, nn.Linear):
        yield _Linear(name, module.weight, module.bias)
    elif isinstance(module, SeparateExperts):
        names = stored_projections(name, transforms)
        for index, expert in enumerate(module):
            for projection, layer in expert.named_children():
                yield from _linears(f"{name}.{index}.{names[projection]}", layer, transforms)
    else:
        yield from _expert_linears(name, module, stored_projections(name, transforms))


def _expert_linears(name: str, module: QuantExperts, names: dict[str, str]) -> Iterator[_Linear]:
    """The format has no stacks."""
    interleaved = is_interleaved(module.activation)
    for index in range(module.down.shape[0]):
        weights = (*grids.halves(module.gate_up[index], interleaved), module.down[index])
        biases = (
            *(
                (None, None)
                if module.gate_up_bias is None
                else grids.row_halves(module.gate_up_bias[index], interleaved)
            ),
            None if module.down_bias is None else module.down_bias[index],
        )
        for projection, weight, bias in zip(PROJECTIONS, weights, biases, strict=True):
            yield _Linear(f"{name}.{index}.{names[projection]}", weight, bias, module.a_quant)


def _config(targets: dict[str, list[str]], dense: list[str], transforms: list[Any]) -> dict[str, Any]:
    renamings = [each.reverse_transform() for each in reversed(transforms) if isinstance(each, WeightRenaming)]

    def spellings(names: list[str]) -> list[str]:
        """Some readers match these against the model's names, and some against the files'."""
        keys = [f"{name}.weight" for name in names]
        for renaming in renamings:
            keys = [renaming.rename_source_key(key)[0] for key in keys]
        return list(dict.fromkeys([*names, *(key.removesuffix(".weight") for key in keys)]))

    # The commonest scheme takes every linear layer that nothing else names. It is the first, which transformers
    # assumes to be the experts'.
    commonest, *others = sorted(targets, key=lambda group: -len(targets[group]))
    groups = [{**json.loads(commonest), "targets": ["Linear"]}]
    groups += [{**json.loads(group), "targets": spellings(targets[group])} for group in others]
    formats = {group["format"] for group in groups}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": spellings(dense),
    }


def _configure(model: Any, quantization: dict[str, Any] | None, quantized_weights: list[str]) -> None:
    # Another model may have been made from the same config object.
    shared, config = model.config, copy.copy(model.config)
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = config
    vars(config).pop("quantization_config", None)
    if quantization:
        config.quantization_config = quantization
    tied = model.all_tied_weights_keys
    if tied and set(tied) <= set(quantized_weights):
        config.tie_word_embeddings = False
