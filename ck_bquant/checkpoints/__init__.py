"""Quantized checkpoints, through transformers. Only this module and `pretrained` can be imported without it."""

import importlib
import sys
from typing import Any

import torch


def import_transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError(f"this needs transformers: pip install 'transformers>=5.17' accelerate ({error})") from error


def make_savable(model: torch.nn.Module) -> None:
    """Makes `save_pretrained` write compressed-tensors, in `model` and every transformers model inside it."""
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    for module in model.modules():
        if isinstance(module, pretrained):
            from ck_bquant.checkpoints.quantizer import attach

            attach(module)
