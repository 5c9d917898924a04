"""Llama 4's block of experts, without a copy of every token for every expert."""

import copy
from typing import Any

import torch
from transformers.models.llama4.modeling_llama4 import Llama4Router, Llama4TextMoe

from ck_bquant.nn.experts import QuantExperts


class RoutedLlama4Moe(Llama4TextMoe):
    """Its experts take each token once, with its choices and their scores."""

    routes_once = True

    def forward(self, hidden_states: torch.Tensor) -> Any:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.router.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits


def route_once(block: Any) -> None:
    """Does nothing to a block that may compute something else."""
    is_usual = type(block) is Llama4TextMoe and "forward" not in vars(block) and type(block.router) is Llama4Router
    if is_usual and isinstance(block.experts, QuantExperts) and block.experts.weights_on_input and _agrees(block):
        block.__class__ = RoutedLlama4Moe


def _agrees(block: Any) -> bool:
    """With this release of transformers, on stand-ins for the block's parts."""
    count, top_k, trial = block.experts.num_experts, block.router.top_k, copy.copy(block)
    x = torch.arange(3 * block.hidden_dim, dtype=torch.float32, device="cpu").view(1, 3, -1).sin()
    every_id = torch.arange(count, device="cpu")
    scores = torch.stack([((every_id + token) % count < top_k) / (2.0 + token) for token in range(3)]).float()

    def router(x: torch.Tensor) -> Any:
        return scores, -scores

    def experts(rows: torch.Tensor, ids: Any = None, weights: Any = None) -> torch.Tensor:
        if ids is None:
            return rows.tanh() * (1 + every_id.repeat_interleave(3)[:, None])
        return ((rows[:, None] * weights[..., None]).tanh() * (1 + ids[..., None])).sum(1)  # type: ignore[no-any-return]

    router.top_k = top_k  # type: ignore[attr-defined]
    vars(trial).update(router=router, experts=experts, shared_expert=torch.cos)
    try:
        torch.testing.assert_close(trial.forward(x), RoutedLlama4Moe.forward(trial, x), rtol=1e-4, atol=1e-3)
    except Exception:  # it differs, or needs more than these parts
        return False
    return True
