"""Linear layers that read the same input, and which a runtime may join into one."""

from collections.abc import Iterable

import torch

from ck_bquant.ops.quantize import quantize
from ck_bquant.scheme import SCHEMES, Scheme
from ck_bquant.tensor import QuantTensor

USUAL_GROUPS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)


def sibling_names(name: str) -> list[str]:
    """Those that the others of this layer's group would have."""
    parent, dot, own = name.rpartition(".")
    return [parent + dot + each for group in USUAL_GROUPS if own in group for each in group if each != own]


def quantize_beside(weight: torch.Tensor, scheme: Scheme, siblings: Iterable[torch.Tensor]) -> QuantTensor:
    """In NVFP4 they share an outer scale, as vLLM applies one to a whole joined layer. Only then are they read."""
    if scheme != SCHEMES["nvfp4"]:
        return quantize(weight, scheme)
    ranges = [torch.stack(each.detach().aminmax()).float().to(weight.device) for each in siblings if each.numel()]
    if not (ranges and weight.numel()):
        return quantize(weight, scheme)
    extremes = torch.stack([torch.stack(weight.detach().aminmax()).float(), *ranges])
    return quantize(weight, scheme, scales=quantize(extremes, scheme).outer_scales)
