"""Inbox: takes the tensors that vLLM's loaders hand to a layer, and keeps them as they are."""

import logging
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from vllm.model_executor.model_loader.weight_utils import initialize_single_dummy_weight

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.readers.base import Reader
from ck_bquant.integrations.vllm.startup import Startup
from ck_bquant.integrations.vllm.versions import LOADERS_LOGGER

_SLOT_DTYPE = torch.float64  # no weight has it
_INPUT_PARTS = ("input_scale", "input_zero_point", "activation_scale")
# Falcon's loader reorders each tensor along its outputs.
_OUTPUT_AXES = {
    **dict.fromkeys(("qweight", "qzeros", "scales"), 1),
    **dict.fromkeys(("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_zero_point"), 0),
}


class Inbox:
    """A piece is what the checkpoint stores as one linear layer: q_proj, or one expert's down_proj."""

    def __init__(self, startup: Startup) -> None:
        self._startup = startup
        self._slots: dict[str, Any] = {}
        self.pieces: dict[Any, dict[str, torch.Tensor]] = defaultdict(dict)

    def open(self, layer: torch.nn.Module, prefixes: Iterable[str], more_parts: Iterable[str] = ()) -> dict[str, Any]:
        """Gives `layer` an empty parameter for each tensor that may come, since loaders look them up by name.

        The caller gives each its `weight_loader`.
        """
        for part in (*_parts_of(self._startup.builder.reader), *more_parts):
            for prefix in prefixes:
                slot: Any = torch.nn.Parameter(torch.empty(0, dtype=_SLOT_DTYPE), requires_grad=False)
                if part in _OUTPUT_AXES:
                    slot.output_dim = _OUTPUT_AXES[part]
                layer.register_parameter(prefix + part, slot)
                self._slots[prefix + part] = slot
        logging.getLogger(LOADERS_LOGGER).addFilter(_is_about_a_real_cast)
        self._startup.expect(layer)
        return self._slots

    def close(self, layer: torch.nn.Module) -> None:
        for name in self._slots:
            delattr(layer, name)

    def stored(self, piece: Hashable, name: str, model_name: str, dtype: torch.dtype) -> Stored:
        stored = Stored.of(name, self.pieces.get(piece, {}))
        stored.model_name, stored.device, stored.dtype = model_name, self._startup.device, dtype
        return stored

    def is_dense(self, pieces: Iterable[Stored]) -> bool:
        """Whether a quantized checkpoint has left all of these as they were."""
        builder, pieces = self._startup.builder, list(pieces)
        if any(builder.reader.reads(stored) or not (self._startup.dummy or "weight" in stored) for stored in pieces):
            return False
        for stored in pieces:
            builder.check_dense(stored)
        return True

    def fill_if_dummy(self, layer: torch.nn.Module) -> None:
        """For a layer that has been handed over, whose parameters vLLM's loader has missed."""
        for parameter in layer.parameters(recurse=False) if self._startup.dummy else ():
            initialize_single_dummy_weight(parameter)


def vllms_parameter(layer: torch.nn.Module, name: str, reason: str) -> Any:
    """Where vLLM's own method takes a tensor. None for g_idx, which vLLM drops once it has accepted the config."""
    parameter = getattr(layer, name, None)
    if parameter is None and not name.endswith("g_idx"):
        raise ValueError(f"{reason}, and vLLM's own method has no place for {name}")
    return parameter


def _is_about_a_real_cast(record: logging.LogRecord) -> bool:
    """vLLM warns of each tensor whose dtype is not its parameter's, but ours cast nothing."""
    return not (isinstance(record.args, tuple) and record.args and record.args[-1] is _SLOT_DTYPE)


def _parts_of(reader: Reader) -> list[str]:
    ordering = ("weight_g_idx",) if "weight_packed" in reader.parts else ()
    return list(dict.fromkeys(("weight", *reader.parts, *ordering, *_INPUT_PARTS)))
