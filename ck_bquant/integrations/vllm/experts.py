"""vLLM's experts, on QuantExperts. vLLM routes the tokens, runs shared experts and adds up the ranks."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from ck_bquant.checkpoints.errors import UnsupportedError
from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.layers import ExpertsShape
from ck_bquant.integrations.vllm import gpt_oss
from ck_bquant.integrations.vllm.experts_options import layout_of, refuse_options
from ck_bquant.integrations.vllm.inbox import Inbox, vllms_parameter
from ck_bquant.integrations.vllm.names import Names
from ck_bquant.integrations.vllm.startup import Startup
from ck_bquant.integrations.vllm.versions import expert_arguments, local_experts
from ck_bquant.nn.experts import QuantExperts
from ck_bquant.plan.experts import INPUT_SCALES
from ck_bquant.tensor_ops.regions import cat

_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKS = {"w1": "gate_up_proj", "w3": "gate_up_proj", "w2": "down_proj"}
_SLOTS = {"w1": "w13_", "w3": "w13_", "w2": "w2_"}


class CkExpertsMethod(FusedMoEMethodBase):
    """`vllms_method` makes the method that vLLM would have chosen."""

    def __init__(
        self, layer: Any, startup: Startup, names: Names, prefix: str, vllms_method: Callable[[str], Any]
    ) -> None:
        super().__init__(layer.moe_config)
        refuse_options(layer, prefix)
        self._startup, self._names, self._prefix, self._vllms_method = startup, names, prefix, vllms_method
        self._inbox = Inbox(startup)
        self._stacks: dict[str, torch.Tensor] = {}
        """By vLLM's name for them, the tensors that came as they are in gpt-oss."""

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        moe = self.moe
        self._arguments, self._local = arguments, local_experts(layer)
        self._shape = ExpertsShape(
            len(self._local), moe.intermediate_size, moe.hidden_dim, layout_of(layer), moe.has_bias
        )
        for name, slot in self._inbox.open(layer, ["w13_", "w2_"], ["weight_scale", *["bias"] * moe.has_bias]).items():
            slot.weight_loader = partial(self._receive, name)
            slot.weight_loader.supports_moe_loading = True
            slot.copy_ = partial(self._stacks.__setitem__, name)  # how a dense gpt-oss is loaded

    def _receive(
        self, slot: str, param: Any, loaded_weight: Any, weight_name: str, shard_id: Any, expert_id: Any, **_: Any
    ) -> bool:
        part = slot.partition("_")[2]
        if expert_id is None:
            self._stacks[slot] = loaded_weight
        elif expert_id not in self._local:
            return False
        elif part == "weight" and loaded_weight.ndim == 3:  # Llama 4's loader gives all of this rank's at once
            for expert, matrix in zip(self._local, loaded_weight, strict=True):
                self._inbox.pieces[expert, shard_id][part] = matrix
        else:
            self._inbox.pieces[expert_id, shard_id][part] = loaded_weight
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "ck_bquant"):
            return
        self._inbox.close(layer)
        if self._stacks:
            self._take(layer, gpt_oss.built(self._startup, self._prefix, self._stacks, self._shape, layer.params_dtype))
        else:
            self._load_listed(layer)
        self._inbox.pieces.clear()
        self._stacks.clear()

    def _load_listed(self, layer: Any) -> None:
        pieces = {
            (index, projection): self._stored(layer, expert, shard)
            for expert, index in self._local.items()
            for shard, projection in _PROJECTIONS.items()
        }
        if self._inbox.is_dense(pieces.values()):
            return self._hand_over(layer, UnquantizedFusedMoEMethod(self.moe), "it is dense")
        try:
            built = self._built(pieces)
        except UnsupportedError as error:
            if self._startup.recipe:
                raise
            return self._hand_over(layer, self._vllms_method(str(error)), str(error))
        self._take(layer, built)

    def _take(self, layer: Any, built: Any) -> None:
        built.expert_map, built.weights_on_input = (
            layer.expert_map_manager.expert_map,
            layer.apply_router_weight_on_input,
        )
        layer.ck_bquant = built
        self._startup.took(layer, self._prefix, built, "expert layers", self.moe.experts_per_token)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any,
        shared_experts_input: Any,
    ) -> Any:
        return layer.ck_bquant(x, topk_ids, topk_weights)

    def _stored(self, layer: Any, expert: int, shard: str) -> Stored:
        projection, start = _PROJECTIONS[shard], f"{self._prefix}.{expert}."
        name = self._names.in_checkpoint(start + getattr(layer, f"ckpt_{projection}_name"))
        if self._startup.dummy and self._shape.has_bias:
            self._inbox.pieces[expert, shard]["bias"] = torch.zeros(self._shape.of(projection)[0], device="cpu")
        stored = self._inbox.stored((expert, shard), name, start + projection, layer.params_dtype)
        stored.scheme = self._startup.scheme_for(f"{self._prefix}.{_STACKS[shard]}")
        return stored

    def _built(self, pieces: dict[tuple[int, str], Stored]) -> torch.nn.Module:
        whole = self._startup.builder.listed_experts(pieces, self._shape)
        if any(getattr(module, "input_order", None) is not None for module in whole.modules()):
            raise ValueError(f"{self._prefix} has act-order; expected none in experts")  # vLLM would drop the order
        if not isinstance(whole, QuantExperts):  # it would wait for the device, which a CUDA graph cannot
            raise UnsupportedError(f"{self._prefix} has mixed schemes, which is not supported in experts")
        return whole if self.moe.tp_size == 1 else self._part_of(whole)

    def _part_of(self, whole: QuantExperts) -> torch.nn.Module:
        shape, width = self._shape, self.moe.intermediate_size_per_partition
        start, stop = self.moe.tp_rank * width, (self.moe.tp_rank + 1) * width
        halves = [slice(half + start, half + stop) for half in (0, shape.intermediate)]
        rows = [slice(2 * start, 2 * stop)] if shape.is_interleaved else halves
        weights = cat([whole.gate_up[:, run] for run in rows], 1), whole.down[..., start:stop]
        first_bias = None if whole.gate_up_bias is None else torch.cat([whole.gate_up_bias[:, run] for run in rows], 1)
        biases = first_bias, None if self.moe.tp_rank else whole.down_bias  # the ranks' results are added up
        scales: Any = [getattr(whole, name) for name in INPUT_SCALES] if whole.down_input_scale is not None else None
        return shape.layout.quantized(weights, biases, whole.a_quant, whole.dtype, scales)

    def _hand_over(self, layer: Any, method: Any, reason: str) -> None:
        """Loads the layer again, as vLLM would have without us."""
        moe = self.moe
        sizes = moe.hidden_dim, moe.intermediate_size_per_partition
        if tuple(method.maybe_roundup_sizes(*sizes, moe.in_dtype, moe.moe_parallel_config)) != sizes:
            raise ValueError(f"{self._prefix} needs vLLM's own method ({reason}), which pads it; drop --quantization")
        layer.quant_method = method
        with self._startup.device:
            method.create_weights(layer=layer, **self._arguments, **expert_arguments(layer, method))
        for (expert, shard), parts in self._inbox.pieces.items():
            for part, tensor in parts.items():
                name = _SLOTS[shard] + part
                if (parameter := vllms_parameter(layer, name, reason)) is not None:
                    parameter.weight_loader(parameter, tensor, name, shard, expert)
        self._inbox.fill_if_dummy(layer)
        method.process_weights_after_loading(layer)
        self._startup.left(layer, self._prefix, method, reason)
