"""QuantLinear: nn.Linear with a frozen, quantized weight."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch

from ck_bquant.checks import check_dtype, check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.nn import state
from ck_bquant.nn.weight_view import READ_ONLY, WeightView
from ck_bquant.ops import gemm
from ck_bquant.quantization import quantize
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor


class QuantLinear(torch.nn.Module):
    """x @ qweight.T + bias. It holds one copy of the weight, preshuffled for its device.

    Args:
        qweight: The [out_features, in_features] weight. One that is already preshuffled is not copied.
        bias: [out_features]. A Parameter is shared; any other tensor becomes a frozen Parameter.
        dtype: The dtype that `.weight` reports and `warm` prepares for. It follows `.to()` and `.half()`.
            Defaults to that of the bias, else bf16. The output always has the input's dtype.
    """

    bias: torch.nn.Parameter | None

    def __init__(
        self, qweight: QuantTensor, bias: torch.Tensor | None = None, *, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__()
        if not isinstance(qweight, QuantTensor):
            raise TypeError(f"qweight is a {type(qweight).__name__}; expected a QuantTensor (see from_linear)")
        if qweight.ndim != 2:
            raise ValueError(f"qweight has shape {tuple(qweight.shape)}; expected [out_features, in_features]")
        self.out_features, self.in_features = qweight.shape
        if bias is not None:
            check_tensor("bias", bias, ACTIVATION_DTYPES, shape=(self.out_features,), device=qweight.device)
            if not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias.detach(), requires_grad=False)
        self.register_parameter("bias", bias)
        self.dtype = dtype or (torch.bfloat16 if bias is None else bias.dtype)
        check_dtype("dtype", self.dtype, ACTIVATION_DTYPES)
        self._hold(qweight)

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, scheme: Scheme | str) -> Self:
        """A quantized version of `linear`, which stays as it is. The two share their bias."""
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear is a {type(linear).__name__}; expected a torch.nn.Linear")
        weight = linear.weight
        check_tensor("linear.weight", weight, ACTIVATION_DTYPES)
        return cls(quantize(weight, scheme), linear.bias, dtype=weight.dtype).train(linear.training)

    @property
    def qweight(self) -> QuantTensor:
        return self._qweight

    @property
    def weight(self) -> torch.Tensor:
        """A read-only dense view of `qweight` that takes no memory."""
        return WeightView(self._qweight, self.dtype)

    def forward(self, input: torch.Tensor) -> torch.Tensor:  # noqa: A002 (nn.Linear's name for it)
        if torch.is_autocast_enabled(self._device_type):
            input = input.to(torch.get_autocast_dtype(self._device_type))  # noqa: A001
        # self.bias would go through Module.__getattr__, which costs a microsecond.
        return gemm(input, self._qweight.mT, bias=self._parameters["bias"])  # type: ignore[no-any-return]

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"element={self._qweight.element}, block={self._qweight.block}, zeros={self._qweight.zeros is not None}"
        )

    def _hold(self, qweight: QuantTensor) -> None:
        self._qweight = held = qweight.preshuffle()
        self._device_type = "cuda" if held.device.type == "cuda" else "cpu"
        # The same memory again as buffers, for code that sizes a model or looks for its device.
        for name, part in (("_codes", held.data), ("_scales", held.scales), ("_zeros", held.zeros)):
            self.register_buffer(name, part, persistent=False)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Moves the weight as `fn` would move a dense one, and keeps casts away from codes and scales."""
        qweight = self._qweight
        probe = fn(torch.empty(1, dtype=self.dtype, device=qweight.device))
        if qweight.device.type == "meta" and not probe.is_meta:  # only to_empty() gets this far
            qweight = qweight._map(lambda part: torch.empty_like(part, device=probe.device))
        elif probe.device != qweight.device:
            qweight = qweight.plain().to(probe.device)
        elif probe.is_cpu and probe.is_shared():
            qweight._map(torch.Tensor.share_memory_)
        if qweight is not self._qweight:
            self._hold(qweight)
        self.dtype = probe.dtype

        buffers, self._buffers = self._buffers, {}
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._buffers = buffers
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":  # as transformers does to tie a head to the embeddings
            raise TypeError(READ_ONLY)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        # The buffers would be a second copy, in an order that belongs to this device.
        return {**vars(self), "_buffers": {}}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)  # type: ignore[no-untyped-call]
        self._hold(self._qweight)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: part for key, part in state.to_state(self._qweight).items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        others = dict(state_dict)
        stored = {key: others.pop(prefix + key) for key in state.KEYS if prefix + key in others}
        missing = [prefix + key for key in state.required_keys(self._qweight) if key not in stored]
        missing_keys.extend(missing)
        try:
            if stored and missing:  # a part of a weight is wrong even with strict=False
                raise ValueError(f"the state dict lacks {', '.join(missing)}; expected all of the weight or none")
            if stored:
                self._load_weight(stored, assign=local_metadata.get("assign_to_params_buffers", False))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {prefix}codes: {error}")
            return
        super()._load_from_state_dict(others, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs)

    def _load_weight(self, stored: dict[str, torch.Tensor], assign: bool) -> None:
        qweight = state.from_state(stored, like=self._qweight)
        if assign:
            self._hold(qweight)
        else:
            with torch.no_grad():
                state.overwrite(self._qweight, qweight)
