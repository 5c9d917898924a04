"""vLLM's experts, on QuantExperts. vLLM routes the tokens, runs shared experts and adds up the ranks."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from ck_bquant.checkpoints.errors import UnsupportedError
from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.layers import ExpertsShape
from ck_bquant.formats.activations import ACTIVATIONS
from ck_bquant.integrations.vllm.inbox import Inbox, vllms_parameter
from ck_bquant.integrations.vllm.names import Names
from ck_bquant.integrations.vllm.options import refuse
from ck_bquant.integrations.vllm.startup import Startup
from ck_bquant.integrations.vllm.versions import NEWER_EXPERT_OPTIONS, local_experts
from ck_bquant.nn.dense_experts import ExpertsLayout
from ck_bquant.nn.experts import QuantExperts
from ck_bquant.plan.experts import INPUT_SCALES
from ck_bquant.tensor_ops.regions import cat

_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_STACKS = {"w1": "gate_up_proj", "w3": "gate_up_proj", "w2": "down_proj"}
_SLOTS = {"w1": "w13_", "w3": "w13_", "w2": "w2_"}
_CLAMPS = ("swiglu_limit", "swiglu_alpha", "swiglu_beta")


class CkExpertsMethod(FusedMoEMethodBase):
    """`vllms_method` makes the method that vLLM would have chosen."""

    def __init__(
        self, layer: Any, startup: Startup, names: Names, prefix: str, vllms_method: Callable[[str], Any]
    ) -> None:
        super().__init__(layer.moe_config)
        _refuse_options(layer, prefix)
        self._startup, self._names, self._prefix, self._vllms_method = startup, names, prefix, vllms_method
        self._inbox = Inbox(startup)

    def create_weights(self, layer: Any, **arguments: Any) -> None:
        self._arguments, self._local = arguments, local_experts(layer)

        def loader_for(part: str) -> Any:
            def receive(
                param: Any, loaded_weight: Any, weight_name: str, shard_id: str, expert_id: int, **_: Any
            ) -> bool:
                is_local = expert_id in self._local
                if is_local:
                    self._inbox.pieces[expert_id, shard_id][part] = loaded_weight
                return is_local

            receive.supports_moe_loading = True  # type: ignore[attr-defined]
            return receive

        self._inbox.open(layer, ["w13_", "w2_"], loader_for)

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "ck_bquant"):
            return
        inbox = self._inbox
        inbox.close(layer)
        pieces = {
            (index, projection): self._stored(layer, expert, shard)
            for expert, index in self._local.items()
            for shard, projection in _PROJECTIONS.items()
        }
        if inbox.is_dense(pieces.values()):
            self._hand_over(layer, UnquantizedFusedMoEMethod(self.moe), "it is dense")
        else:
            try:
                built = self._built(layer, pieces)
            except UnsupportedError as error:
                if self._startup.recipe:
                    raise
                self._hand_over(layer, self._vllms_method(str(error)), str(error))
            else:
                layer.ck_bquant = built
                self._startup.took(layer, self._prefix, built, "expert layers", self.moe.experts_per_token)
        inbox.pieces.clear()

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
        if (local := layer.expert_map) is not None:
            topk_ids = torch.where(topk_ids < 0, -1, local[topk_ids])  # -1 is padding, or another rank's expert
        return layer.ck_bquant(x, topk_ids, topk_weights)

    def _stored(self, layer: Any, expert: int, shard: str) -> Stored:
        projection, start = _PROJECTIONS[shard], f"{self._prefix}.{expert}."
        name = self._names.in_checkpoint(start + getattr(layer, f"ckpt_{projection}_name"))
        stored = self._inbox.stored((expert, shard), name, start + projection, layer.params_dtype)
        stored.scheme = self._startup.scheme_for(f"{self._prefix}.{_STACKS[shard]}")
        return stored

    def _built(self, layer: Any, pieces: dict[tuple[int, str], Stored]) -> torch.nn.Module:
        moe = self.moe
        layout = ExpertsLayout(False, ACTIVATIONS[_ACTIVATIONS[moe.activation.value]], False)
        shape = ExpertsShape(moe.num_local_experts, moe.intermediate_size, moe.hidden_dim, layout, has_bias=False)
        whole = self._startup.builder.listed_experts(pieces, shape)
        if any(getattr(module, "input_order", None) is not None for module in whole.modules()):
            raise ValueError(f"{self._prefix} has act-order; expected none in experts")  # vLLM would drop the order
        if not isinstance(whole, QuantExperts):  # it would wait for the device, which a CUDA graph cannot
            raise UnsupportedError(f"{self._prefix} has mixed schemes, which is not supported in experts")
        if moe.tp_size == 1:
            return whole
        start = moe.tp_rank * moe.intermediate_size_per_partition
        stop = start + moe.intermediate_size_per_partition
        gate_up = cat([whole.gate_up[:, half + start : half + stop] for half in (0, shape.intermediate)], 1)
        scales: Any = [getattr(whole, name) for name in INPUT_SCALES] if whole.down_input_scale is not None else None
        return layout.quantized(
            (gate_up, whole.down[..., start:stop]), (None, None), whole.a_quant, whole.dtype, scales
        )

    def _hand_over(self, layer: Any, method: Any, reason: str) -> None:
        """Loads the layer again, as vLLM would have without us."""
        moe = self.moe
        sizes = moe.hidden_dim, moe.intermediate_size_per_partition
        if tuple(method.maybe_roundup_sizes(*sizes, moe.in_dtype, moe.moe_parallel_config)) != sizes:
            raise ValueError(f"{self._prefix} needs vLLM's own method ({reason}), which pads it; drop --quantization")
        layer.quant_method = method
        with self._startup.device:
            method.create_weights(layer=layer, **self._arguments)
        for (expert, shard), parts in self._inbox.pieces.items():
            for part, tensor in parts.items():
                name = _SLOTS[shard] + part
                if (parameter := vllms_parameter(layer, name, reason)) is not None:
                    parameter.weight_loader(parameter, tensor, name, shard, expert)
        self._inbox.fill_if_dummy(layer)
        method.process_weights_after_loading(layer)
        self._startup.left(layer, self._prefix, method, reason)


def _refuse_options(layer: Any, prefix: str) -> None:
    moe = layer.moe_config
    options = {
        f"the activation {moe.activation.value}": moe.activation.value not in _ACTIVATIONS,
        "apply_router_weight_on_input": layer.apply_router_weight_on_input,
        "a bias": moe.has_bias,
        "a fused shared expert": layer.expert_map_manager.num_fused_shared_experts,
        "--enable-eplb": moe.moe_parallel_config.enable_eplb,
        "--data-parallel-size": moe.dp_size > 1,
        "--prefill-context-parallel-size": moe.pcp_size > 1,
        **{name: getattr(moe, name, None) for name in NEWER_EXPERT_OPTIONS},
        **{name: getattr(layer, name) is not None or getattr(moe, name) is not None for name in _CLAMPS},
    }
    for option, is_set in options.items():
        refuse(f"{option}, for {prefix},", is_set)
