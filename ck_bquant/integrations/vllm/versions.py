"""The releases of vLLM that the plugin has run with, and what it uses of theirs that is private or often changes."""

import os
from importlib.metadata import version
from typing import Any

TESTED = ("0.26", "0.36")
_OVERRIDE = "CK_BQUANT_ANY_VLLM"

_MODELOPT = ("modelopt", "modelopt_fp4")
SHARED_METHODS = ("gptq", "auto_gptq", "awq", "auto_awq", "fp8", "compressed-tensors", "quark", *_MODELOPT)
"""vLLM's names for the formats whose tensors reach a layer whole, as they are stored."""

GPT_OSS_METHODS = ("mxfp4", "gpt_oss_mxfp4")
"""The same for gpt-oss, which has a loader of its own."""

EMBEDDINGS_NAME = "model.embed_tokens"
"""For those that a model leaves unnamed, as Llama does in 0.26."""

NEWER_EXPERT_OPTIONS = ("tp_shard_with_padding", "qat_activation_key")
"""Those that we refuse, and that 0.26 does not have."""

LOADERS_LOGGER = "vllm.model_executor.models.utils"


def check_version() -> None:
    found = version("vllm")
    if ".".join(found.split(".")[:2]) not in TESTED and os.environ.get(_OVERRIDE) != "1":
        raise ValueError(
            f"vLLM is {found}, with which --quantization ck_bquant has not been tested; "
            f"expected {' or '.join(TESTED)}. Set {_OVERRIDE}=1 to try it, and check the model's answers"
        )


def as_stored(config: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's quantization_config, without what vLLM has written into it."""
    kept = {key: value for key, value in config.items() if key not in ("total_num_heads", "total_num_kv_heads")}
    renamed = {**dict.fromkeys(GPT_OSS_METHODS, "mxfp4"), **dict.fromkeys(_MODELOPT, "modelopt")}
    return {**kept, "quant_method": renamed.get(config["quant_method"], config["quant_method"])}


def local_experts(layer: Any) -> dict[int, int]:
    """For each expert that this rank has, its place here."""
    table = layer.expert_map_manager.expert_map
    places = range(layer.moe_config.num_experts) if table is None else table.tolist()
    return {expert: place for expert, place in enumerate(places) if place >= 0}


def expert_arguments(layer: Any, method: object) -> dict[str, int]:
    """What vLLM 0.26 gives only to some methods' `create_weights`."""
    is_needed = getattr(layer, "_needs_intermediate_size_param", lambda _: False)(method)
    return {"intermediate_size_full": layer.moe_config.intermediate_size} if is_needed else {}


def linear_loader(layer: Any, method: object) -> Any:
    """The one of a layer's two loaders that vLLM would give to `method`."""
    from vllm.model_executor.layers.linear import WEIGHT_LOADER_V2_SUPPORTED

    is_new = type(method).__name__ in WEIGHT_LOADER_V2_SUPPORTED and hasattr(layer, "weight_loader_v2")
    return layer.weight_loader_v2 if is_new else layer.weight_loader
