"""Quantized checkpoints, through transformers. Only this module and `pretrained` can be imported without it."""

import functools
import importlib
import sys
from typing import Any


def import_transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError(f"this needs transformers: pip install 'transformers>=5.17' accelerate ({error})") from error


def extend_save_pretrained() -> None:
    """Makes transformers save any model that has quantized layers as compressed-tensors. Other models save as before.

    Left alone it would write the layers' state dicts, and later load that with random weights in their place. A layer
    cannot tell which model it will be part of, so this has to be done to the base class.
    """
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    if base is not None:
        _extend(base)


@functools.cache
def _extend(base: Any) -> None:
    original = base.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        from ck_bquant.checkpoints.hooks import before_saving

        before_saving(self)
        return original(self, *args, **kwargs)

    base.save_pretrained = save_pretrained
