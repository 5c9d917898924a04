"""The shapes of a transformers model, from its config alone."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

import pandas as pd
import torch

from ck_bquant.base.arithmetic import ceil_div
from ck_bquant.checkpoints import import_transformers
from ck_bquant.nn.dense_experts import experts_layout
from ck_bquant.nn.recipe import DEFAULT_SKIP
from ck_bquant.nn.routed_experts import TorchActivation
from ck_bquant.nn.siblings import USUAL_GROUPS
from ck_bquant.tuning.shapes import NONE, Shape

TOKENS = (1, 16, 64, 128, 256, 1024, 4096)

# How tensor parallelism treats a layer, by its name. Any other is split along N.
_SPLIT_ALONG_K = ("o_proj", "out_proj", "down_proj", "dense", "dense_4h_to_h", "fc2", "w2", "output_linear")
_NOT_SPLIT = ("q_a_proj", "kv_a_proj_with_mqa", "gate", "router", "layer", "shared_expert_gate")
_KEY_VALUE = ("k_proj", "v_proj")
_GATES = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu", "gelu_pytorch_tanh": "geglu_tanh"}
_TOP_K_NAMES = ("num_experts_per_tok", "top_k_experts")


def model_shapes(
    model: str,
    *,
    tp: int = 1,
    tokens: Sequence[int] = TOKENS,
    a_quants: Sequence[str] = (NONE,),
    fused: bool = False,
    vllm: bool = False,
) -> pd.DataFrame:
    """The GEMMs of a language model, as `sweep` takes them. No weights are loaded.

    Args:
        model: A Hugging Face name, or a folder with a config.json.
        tp: How many devices share each layer.
        tokens: The values of M. Experts get top-k rows for each token.
        a_quants: How activations are quantized; "none" leaves them as they are.
        fused: Whether layers that share an input are one GEMM, as after `fuse`.
        vllm: Whether they are as the vLLM plugin runs them: joined, and with the steps between them fused in.
    """
    if type(tp) is not int or tp < 1:
        raise ValueError(f"tp is {tp!r}; expected a whole number of at least 1")
    config, network = _skeleton(model)
    layers = [*_linear_layers(network, config, tp, fused or vllm, vllm), *_expert_layers(network, config, tp)]
    if not layers:
        raise ValueError(f"the model {model!r} has no linear layers or experts; expected some to tune")
    shapes = (
        shape
        for layer, a_quant, count in itertools.product(dict.fromkeys(layers), a_quants, tokens)
        for shape in _with_a_quant(replace(layer, m=layer.m * count), a_quant.lower(), vllm)
    )
    # What stays empty is the caller's to choose.
    frame = pd.DataFrame([asdict(shape) for shape in shapes]).drop(columns=["scheme", "layout"])
    return frame.assign(dtype=frame["dtype"].mask(frame["dtype"] == Shape.dtype))


def _skeleton(model: str) -> tuple[Any, torch.nn.Module]:
    transformers = import_transformers()
    try:
        config = transformers.AutoConfig.from_pretrained(model, trust_remote_code=False).get_text_config()
        with torch.device("meta"):
            return config, transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read the config of the model {model!r}: {error}") from error


def _linear_layers(network: torch.nn.Module, config: Any, tp: int, fused: bool, has_gates: bool) -> Iterator[Shape]:
    """For one token."""
    for parent in network.modules():
        linears = ((name, child) for name, child in parent.named_children() if isinstance(child, torch.nn.Linear))
        sizes = {name: _shard(name, layer, config, tp) for name, layer in linears if name not in DEFAULT_SKIP}
        for names in USUAL_GROUPS:
            if fused and all(name in sizes for name in names):
                parts = [sizes.pop(name) for name in names]
                sizes["gate_up_proj" if "gate_proj" in names else names[0]] = sum(n for n, _ in parts), parts[0][1]
        for name, (n, k) in sizes.items():
            yield Shape(1, n, k, activation=_gate_of(config) if has_gates and name == "gate_up_proj" else NONE)


def _shard(name: str, layer: torch.nn.Linear, config: Any, tp: int) -> tuple[int, int]:
    n, k = layer.out_features, layer.in_features
    if name in _NOT_SPLIT:
        return n, k
    if name in _SPLIT_ALONG_K:
        return n, _part(name, k, tp)
    # With more devices than key and value heads, each device keeps one whole head.
    heads = getattr(config, "num_key_value_heads", None) if name in _KEY_VALUE else None
    return _part(name, n, min(tp, heads or tp)), k


def _expert_layers(network: torch.nn.Module, config: Any, tp: int) -> Iterator[Shape]:
    """For one token. Every device holds a slice of each expert."""
    for module in network.modules():
        gate_up, down = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
        if not (isinstance(gate_up, torch.Tensor) and isinstance(down, torch.Tensor) and down.ndim == 3):
            continue
        experts, hidden, top_k = len(down), config.hidden_size, _top_k(config)
        width = _part("each expert", ceil_div(down[0].numel(), hidden), tp)
        layout = experts_layout(module)
        gate = layout.activation.kind if layout else _gate_of(config)
        if layout and isinstance(layout.activation, TorchActivation):
            gate = NONE
        yield Shape(top_k, 2 * width, hidden, groups=experts, activation=gate)
        yield Shape(top_k, hidden, width, groups=experts)


def _gate_of(config: Any) -> str:
    return _GATES.get(getattr(config, "hidden_act", ""), NONE)


def _top_k(config: Any) -> int:
    for name in _TOP_K_NAMES:
        if type(top_k := getattr(config, name, None)) is int:
            return top_k
    raise ValueError(f"the config does not say how many experts a token gets; expected {' or '.join(_TOP_K_NAMES)}")


def _part(name: str, size: int, parts: int) -> int:
    if size % parts:
        raise ValueError(f"tp splits the {size} features of {name} into {parts}; expected a tp that divides them")
    return size // parts


def _with_a_quant(shape: Shape, a_quant: str, is_chained: bool) -> list[Shape]:
    """Experts and chained layers get their input quantized, and quantize after the first GEMM or before the second."""
    if a_quant == NONE or not (shape.groups or is_chained):
        return [replace(shape, a_quant=a_quant)]
    given = replace(shape, dtype=a_quant)
    return [given, replace(shape, a_quant=a_quant) if shape.activation == NONE else replace(given, out_quant=a_quant)]
