"""warm: compiles a model's kernels before the first request needs them."""

import torch

from ck_bquant.backends import backend_for
from ck_bquant.nn.convert import check_model
from ck_bquant.nn.linear import QuantLinear
from ck_bquant.problem import Problem
from ck_bquant.validation import describe


def warm(model: torch.nn.Module, max_tokens: int) -> None:
    """Prepares every kernel that the model's quantized layers need for 1 to `max_tokens` contiguous rows.

    Inputs are taken to have each layer's dtype, or autocast's if that is on. Layers on the CPU need nothing.
    """
    check_model(model)
    if type(max_tokens) is not int:
        raise TypeError(f"max_tokens is {max_tokens!r}; expected an integer")
    if max_tokens < 1:
        raise ValueError(f"max_tokens is {max_tokens}; expected at least 1")
    layers = (module for module in model.modules() if isinstance(module, QuantLinear))
    for problem in dict.fromkeys(_problem_of(layer) for layer in layers if layer.qweight.device.type == "cuda"):
        if problem.n and problem.k:
            backend_for(problem.device).warm(problem, max_tokens)


def _problem_of(layer: QuantLinear) -> Problem:
    device = layer.qweight.device
    dtype = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else layer.dtype
    row = torch.empty((1, layer.in_features), dtype=dtype, device=device)
    return describe(row, layer.qweight.mT, bias=layer.bias).problem
