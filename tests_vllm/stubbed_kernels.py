"""Lets vLLM's own methods load a checkpoint on the CPU: they take its tensors, but get no kernels."""

import importlib
import pkgutil
import re
import sys
from unittest.mock import MagicMock

import torch

STUB = "CK_BQUANT_TEST_STUB_KERNELS"
SAVE_TO = "CK_BQUANT_TEST_SAVE_LOADED_TO"
"""The engine writes its parameters to this file once they are loaded, and stops."""
UNSET_BYTE = 0x7B

_CHOOSES_KERNEL = re.compile(r"(choose|init)_\w+_kernel")
_CHOOSES_BACKEND = re.compile(r"select_\w+_backend")


def _choosing(backend):
    return lambda *_, **__: (backend, type("Stub", (MagicMock,), {"is_monolithic": bool}))


def install():
    from vllm.model_executor.layers import quantization
    from vllm.model_executor.layers.quantization import auto_gptq, compressed_tensors, mxfp4  # noqa: F401

    for module in pkgutil.walk_packages(compressed_tensors.__path__, f"{compressed_tensors.__name__}."):
        if re.search("wna16|w8a|w4a4", module.name, re.IGNORECASE):
            importlib.import_module(module.name)
    for module in [module for name, module in sys.modules.items() if name.startswith(quantization.__name__)]:
        for name in list(vars(module)):
            if _CHOOSES_KERNEL.fullmatch(name):
                setattr(module, name, lambda *_, **__: MagicMock(__name__="stub"))
            elif _CHOOSES_BACKEND.fullmatch(name):
                setattr(module, name, _choosing(getattr(module, "WNA16MoEBackend", MagicMock()).MARLIN))


def stop_after_loading(path):
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    load = DefaultModelLoader.load_weights

    def load_and_save(loader, model, config):
        for parameter in model.parameters():
            if parameter.numel():
                parameter.data.view(-1).view(torch.uint8).fill_(UNSET_BYTE)
        load(loader, model, config)
        torch.save({name: parameter.data for name, parameter in model.named_parameters()}, path)
        raise InterruptedError("loaded")

    DefaultModelLoader.load_weights = load_and_save
