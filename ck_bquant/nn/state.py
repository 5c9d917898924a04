"""A quantized weight in a state dict. Every later release must read this layout; see docs/formats.md."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ck_bquant.base.checks import check_tensor
from ck_bquant.nn.codes_view import buffer_behind
from ck_bquant.nn.form import Form, as_bytes, check_memory, from_bytes
from ck_bquant.tensor import QuantTensor

OPTIONAL_KEYS = ("zeros", "outer_scales")
KEYS = ("codes", "scales", *OPTIONAL_KEYS, "format")


def to_state(
    form: Form, codes: torch.Tensor, scales: torch.Tensor, *optional: torch.Tensor | None
) -> dict[str, torch.Tensor]:
    """Each tensor apart, since a loader may have left some on the meta device."""
    codes = buffer_behind(codes)
    check_memory(codes, scales, *optional)
    state = {"codes": form.fitted_to(codes).to_stored(codes), "scales": as_bytes(scales.detach()).contiguous()}
    for key, part in zip(OPTIONAL_KEYS, optional, strict=True):
        if part is not None:
            state[key] = part.detach().contiguous()
    return {**state, "format": form.format_tensor("cpu")}


def required_keys(parts: Collection[str]) -> list[str]:
    """For a weight that has these parts."""
    return [key for key in KEYS if key not in OPTIONAL_KEYS or key in parts]


def from_state(state: Mapping[str, torch.Tensor], like: QuantTensor) -> QuantTensor:
    """`read_as` for the way in which `like` is quantized."""
    return read_as(state, Form.of(like), like.parts())


def read_as(state: Mapping[str, torch.Tensor], form: Form, parts: Collection[str]) -> QuantTensor:
    """The stored weight, on the stored tensors. Raises unless it is quantized in the way of `form`."""
    form.check_format(state["format"])
    for key, words in zip(OPTIONAL_KEYS, ("zero point", "outer scale"), strict=True):
        if key in state and key not in parts:
            raise ValueError(f"the stored weight has {key}; expected none, as this layer's scheme has no {words}")
    codes = state["codes"]
    check_tensor("codes", codes, (getattr(codes, "dtype", torch.uint8),), shape=form.stored_shape)
    return form.fitted_to(codes).checked_weight_on(codes, state["scales"], *map(state.get, OPTIONAL_KEYS))


def stored_weight(state: Mapping[str, torch.Tensor]) -> QuantTensor:
    """Quantized in whatever way its format says."""
    form = json.loads(bytes(state["format"].tolist()))
    optional: dict[str, Any] = {key: state.get(key) for key in OPTIONAL_KEYS}
    return QuantTensor(state["codes"], from_bytes(state["scales"]), **optional, **form)


def check_overwrite(target: QuantTensor, source: QuantTensor) -> None:
    if target.device.type == "meta":
        raise ValueError("the layer is on the meta device; expected assign=True, or to_empty() before loading")
    if target.scales.dtype not in (source.scales.dtype, torch.float32):
        raise TypeError(
            f"the stored scales are {source.scales.dtype}; expected this layer's {target.scales.dtype}, "
            "or assign=True to keep them as they are"
        )
    if source.outer_axis not in (None, target.outer_axis):
        raise ValueError("the stored outer_scales differ along another axis than this layer's; expected assign=True")


@torch.no_grad()
def overwrite(target: QuantTensor, source: QuantTensor) -> None:
    """Copies a stored weight into the memory of `target`, in whatever order that has."""
    target.data.view(torch.uint8).copy_(Form.of(target).from_stored(source.data.to(target.device)))
    for name, part in target.parts().items():
        if name != "data":
            part.copy_(getattr(source, name))
