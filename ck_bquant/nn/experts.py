"""QuantExperts: the experts of a MoE layer, with frozen, quantized weights."""

from typing import Any

import torch

from ck_bquant.base.checks import check_tensor
from ck_bquant.base.modes import is_autocasting, is_tracing
from ck_bquant.nn.holder import WeightHolder, codes_attribute
from ck_bquant.ops.eager.moe import run_described
from ck_bquant.ops.moe import moe
from ck_bquant.plan.experts import INPUT_SCALES, Experts, described_stack
from ck_bquant.plan.validation import optional_scheme
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor

_BUFFERS = ("expert_map", *INPUT_SCALES)


class QuantExperts(WeightHolder):
    """`moe` as a module, called as transformers calls its experts. The other arguments are those of `moe`.

    Args:
        gate_up: [E, 2I, H]. One that is already preshuffled is not copied.
        down: [E, H, I].
        dtype: The dtype that `warm` prepares for. It follows `.to()` and `.half()`. Defaults to that of a bias, else
            bf16. The output always has the input's dtype.
    """

    gate_up_codes = codes_attribute("gate_up_")
    down_codes = codes_attribute("down_")
    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None
    expert_map: torch.Tensor | None
    gate_up_input_scale: torch.Tensor | None
    down_input_scale: torch.Tensor | None

    def __init__(
        self,
        gate_up: QuantTensor,
        down: QuantTensor,
        *,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        activation: str = "swiglu",
        a_quant: Scheme | str | None = None,
        gate_up_input_scale: torch.Tensor | None = None,
        down_input_scale: torch.Tensor | None = None,
        expert_map: torch.Tensor | None = None,
        weights_on_input: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        buffers = dict(zip(_BUFFERS, (expert_map, gate_up_input_scale, down_input_scale), strict=True))
        stacks = described_stack("gate_up", gate_up), described_stack("down", down)
        experts = Experts.checked(
            gate_up_bias,
            down_bias,
            expert_map,
            gate_up_input_scale,
            down_input_scale,
            *stacks,
            activation,
            a_quant,
            weights_on_input,
        )
        _check_values(buffers, experts.count)
        bias = experts.gate_up_bias or experts.down_bias
        super().__init__({"gate_up_": gate_up, "down_": down}, dtype or (bias.dtype if bias else torch.bfloat16))
        self._register_bias("gate_up_bias", gate_up_bias, gate_up)
        self._register_bias("down_bias", down_bias, down)
        self.num_experts, self.hidden_dim, self.intermediate_dim = experts.count, experts.hidden, experts.intermediate
        self.activation, self.a_quant = activation, optional_scheme("a_quant", a_quant)
        self.weights_on_input = weights_on_input
        for name, buffer in buffers.items():
            self.register_buffer(name, None if buffer is None else buffer.detach())

    @property
    def gate_up(self) -> QuantTensor:
        return self._weight("gate_up_")

    @property
    def down(self) -> QuantTensor:
        return self._weight("down_")

    @property
    def description(self) -> Experts:
        """All that the layer's kernels depend on."""
        return self._described(self.activation)

    def _described(self, activation: str) -> Experts:
        stacks = described_stack("gate_up", self.gate_up), described_stack("down", self.down)
        return Experts.checked(*self._tensors(), *stacks, activation, self.a_quant, self.weights_on_input)

    def _tensors(self) -> tuple[Any, Any, Any, Any, Any]:
        biases, buffers = self._parameters, self._buffers  # quicker than Module.__getattr__
        return (
            biases["gate_up_bias"],
            biases["down_bias"],
            buffers["expert_map"],
            buffers["gate_up_input_scale"],
            buffers["down_input_scale"],
        )

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        if not (is_tracing() or is_autocasting()):
            gate_up, down = self._current("gate_up_"), self._current("down_")
            tensors = (hidden_states, top_k_index, top_k_weights, *self._tensors())
            layer = (
                gate_up.description.transposed,
                down.description.transposed,
                self.activation,
                self.a_quant,
                self.weights_on_input,
            )
            return run_described(tensors, gate_up.weight, down.weight, layer)
        gate_up_bias, down_bias, expert_map, gate_up_input_scale, down_input_scale = self._tensors()
        return moe(
            hidden_states,
            self._operand("gate_up_"),
            self._operand("down_"),
            top_k_index,
            top_k_weights,
            gate_up_bias=gate_up_bias,
            down_bias=down_bias,
            activation=self.activation,
            a_quant=self.a_quant,
            gate_up_input_scale=gate_up_input_scale,
            down_input_scale=down_input_scale,
            expert_map=expert_map,
            weights_on_input=self.weights_on_input,
        )

    def extra_repr(self) -> str:
        return (
            f"num_experts={self.num_experts}, hidden_dim={self.hidden_dim}, intermediate_dim={self.intermediate_dim}, "
            f"activation={self.activation}, element={self.gate_up.element}, block={self.gate_up.block}"
            + (f", a_quant={self.a_quant.element} in blocks of {self.a_quant.block}" if self.a_quant else "")
        )

    def _check_stored(self, state_dict: dict[str, Any], prefix: str) -> None:
        stored = {name: state_dict.get(prefix + name) for name in _BUFFERS}
        for name, tensor in stored.items():
            if tensor is not None and (own := self._buffers[name]) is not None:
                check_tensor(name, tensor, (own.dtype,), shape=own.shape)
        _check_values(stored, self.down.shape[0])

    def __setstate__(self, saved: dict[str, Any]) -> None:
        """Pickles of release 0.1.0 lack the later options."""
        buffers = dict.fromkeys(_BUFFERS) | saved["_buffers"]
        super().__setstate__({"weights_on_input": False, **saved, "_buffers": buffers})


def _check_values(buffers: dict[str, Any], count: int) -> None:
    """Waits for the device, which is why `moe` does not check them."""
    for name, values in buffers.items():
        if values is None or values.is_meta:
            continue
        if name in INPUT_SCALES and not ((values > 0) & values.isfinite()).all():
            raise ValueError(f"{name} is {values.tolist()}; expected positive, finite numbers")
        if name == "expert_map" and not ((values >= -1) & (values < count)).all():
            raise ValueError(f"expert_map is {values.tolist()}; expected -1, or indices of the {count} experts here")
