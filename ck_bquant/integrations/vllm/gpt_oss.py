"""gpt-oss's experts. vLLM's loader for it gives whole stacks, which it has cut for this rank."""

from collections.abc import Mapping

import torch

from ck_bquant.checkpoints.files import Stored
from ck_bquant.checkpoints.layers import ExpertsShape
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.integrations.vllm.startup import Startup

_STACKS = {"w13": "gate_up_proj", "w2": "down_proj"}
_BLOCK_BYTES = 16


def built(
    startup: Startup, prefix: str, tensors: Mapping[str, torch.Tensor], shape: ExpertsShape, dtype: torch.dtype
) -> torch.nn.Module:
    """`tensors` have vLLM's names, such as w13_weight_scale."""
    gate_up, down = (_stored(startup, f"{prefix}.{stack}", tensors, slot, dtype) for slot, stack in _STACKS.items())
    rows = gate_up.header("bias").shape[-1]  # ranks get whole blocks, and so may get unequal parts
    sizes = (gate_up, rows), (down, shape.hidden)
    biases = [stored.take("bias", ACTIVATION_DTYPES, (shape.experts, size)).to(dtype) for stored, size in sizes]
    return startup.builder.stacked_experts(gate_up, down, shape._replace(intermediate=rows // 2), biases)


def _stored(startup: Startup, name: str, tensors: Mapping[str, torch.Tensor], slot: str, dtype: torch.dtype) -> Stored:
    parts = {key.partition("_")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{slot}_")}
    if not startup.recipe:  # back to the checkpoint's names and shapes
        parts = {
            {"weight": "weight_blocks", "weight_scale": "weight_scales"}.get(key, key): parts[key] for key in parts
        }
        if "weight_blocks" in parts:
            parts["weight_blocks"] = parts["weight_blocks"].unflatten(-1, (-1, _BLOCK_BYTES))
    stored = Stored.of(name, parts)
    stored.device, stored.dtype, stored.scheme = startup.device, dtype, startup.scheme_for(name)
    return stored
