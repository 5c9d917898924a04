"""Tensors that no layer has read: which may be passed over, and an error for the rest."""

import re
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from ck_bquant.checkpoints.errors import UnsupportedError
from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers.base import Reader

# Attention and its cache stay in the model's dtype.
_ATTENTION_SCALE = re.compile(r"(q|k|v|kv|prob)_(global_|output_)?(scale|zero_point)")
_OUTPUT_SCALE = re.compile(r"output_(scale|zero_point)")
_INPUT_SCALE = re.compile(r"(\w+_)?(input|activation)_(global_)?(scale|zero_point)")
# Older releases of transformers saved these constants.
_CONSTANT = re.compile(r"masked_bias|(causal_)?mask|inv_freq|(cos|sin)_cached|embed_positions")
_LISTED_EXPERT = re.compile(r"(.+)\.\d+\.\w+")
# Some GPTQ writers give every layer a bias of zeros, and symmetric schemes may come with zero points.
_HARMLESS_IF_ZERO = ("bias", "weight_zero_point", "input_zero_point", "output_zero_point")


class Strays:
    """`follows_checkpoint` is whether activations are quantized as the checkpoint says, and not as the caller does."""

    def __init__(self, reader: Reader, follows_checkpoint: bool) -> None:
        self._reader, self._follows_checkpoint = reader, follows_checkpoint

    def refuse_unread(self, stored: Stored, has_bias: bool = False) -> None:
        for part in sorted(stored.keys.keys() - stored.taken - ({"bias"} if has_bias else set())):
            if self._is_unused_scale(stored, part):
                continue
            if part not in _HARMLESS_IF_ZERO or stored.files.read(stored.keys[part]).float().any():
                raise _stray(stored.key(part))

    def refuse_nested(self, keys: set[str], layers: Iterable[Sequence[Stored]]) -> None:
        """Of `keys`, those below a quantized module, which is given as its tensors."""
        modules: dict[str, Stored] = {}
        placed: set[str] = set()
        for tensors in layers:
            for stored in tensors:
                modules[_module_of(stored, is_expert=len(tensors) > 1)] = stored
                placed.update(stored.keys.values())
        for key in sorted(keys - placed):
            owner = next((modules[name] for name in _parents(key) if name in modules), None)
            if owner and not self._is_unused_scale(owner, key.rpartition(".")[2]):
                raise _stray(key)

    def refuse_unexpected(self, model: nn.Module, keys: Iterable[str]) -> None:
        """Of the keys that transformers found no place for, those within a layer or a block that the model has.

        The others belong to whole parts that it lacks, such as another head or layers that predict further tokens.
        """
        modules = dict(model.named_modules(remove_duplicate=False))
        for key in sorted(keys):
            name, _, part = key.rpartition(".")
            owner = next((each for each in _parents(key) if each in modules), "")
            has_weight = hasattr(modules[owner], "weight")
            is_inside = has_weight or any(word.isdigit() for word in owner.split("."))
            is_mask = part == "bias" and owner == name and not has_weight
            is_used = not (is_mask or _CONSTANT.fullmatch(part) or self._is_unused_scale(Stored.of(name, {}), part))
            if is_inside and is_used:
                raise _stray(key)

    def _is_unused_scale(self, stored: Stored, part: str) -> bool:
        if _OUTPUT_SCALE.fullmatch(part):
            return not self._follows_checkpoint or self._reader.feeds_cache(stored)
        return bool(_ATTENTION_SCALE.fullmatch(part) or (not self._follows_checkpoint and _INPUT_SCALE.fullmatch(part)))


def _module_of(stored: Stored, is_expert: bool) -> str:
    """Experts are called <module>.<stack> or <module>.<index>.<projection>. A stack may also look like a layer."""
    if is_expert and (match := _LISTED_EXPERT.fullmatch(stored.name)):
        return match[1]
    return stored.name.rpartition(".")[0] if stored.is_stack else stored.name


def _parents(key: str) -> Iterator[str]:
    """The nearest first."""
    while key := key.rpartition(".")[0]:
        yield key


def _stray(key: str) -> ValueError:
    return UnsupportedError(f"the checkpoint has {key}, which is not supported for this layer")
