"""What the command line asks for: our own options, and vLLM's modes that we must refuse."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vllm import envs

from ck_bquant.checkpoints import METHOD
from ck_bquant.checkpoints.layers import AQuant
from ck_bquant.nn.recipe import DEFAULT_SKIP, EMBEDDING, HEAD, Recipe
from ck_bquant.plan.validation import optional_scheme
from ck_bquant.scheme import Scheme

_KEYS = ("scheme", "a_quant", "skip", "head", "fuse")
_EXAMPLE = """--additional-config '{"ck_bquant": {"scheme": "int4_g128"}}'"""
# The others reuse a tensor's memory once a layer has seen it, or fill the parameters themselves.
_LOAD_FORMATS = ("auto", "hf", "safetensors", "pt", "dummy")


class Options(NamedTuple):
    recipe: Recipe | None
    """For a dense checkpoint."""
    a_quant: AQuant
    head: Scheme | None
    fuses: bool


def checked_options(additional_config: object, is_quantized: bool) -> Options:
    if not isinstance(additional_config, dict):
        raise TypeError(f"additional_config is a {type(additional_config).__name__}; expected a dict")
    given = additional_config.get(METHOD, {})
    if not isinstance(given, Mapping) or given.keys() - set(_KEYS):
        raise ValueError(f"additional_config has {METHOD}: {given!r}; expected the keys {_KEYS}, as in {_EXAMPLE}")
    a_quant: AQuant = "checkpoint"
    if given.get("a_quant", "checkpoint") != "checkpoint":
        a_quant = optional_scheme("a_quant", given["a_quant"])
    head = optional_scheme("head", given.get("head"))
    if not isinstance(fuses := given.get("fuse", True), bool):
        raise ValueError(f"additional_config has fuse: {fuses!r}; expected true or false")
    if is_quantized:
        if extra := given.keys() & {"scheme", "skip"}:
            raise ValueError(f"additional_config has {sorted(extra)}; expected neither, as the checkpoint is quantized")
        return Options(None, a_quant, head, fuses)
    if "scheme" not in given:
        raise ValueError(f"the checkpoint is not quantized; expected a scheme, as in {_EXAMPLE}")
    recipe = Recipe.checked(given["scheme"], given.get("skip", DEFAULT_SKIP))
    for pattern in recipe.schemes:
        refuse(f"the pattern {pattern!r} in scheme", EMBEDDING in pattern)
        if HEAD in pattern:
            raise ValueError(f"scheme has the pattern {pattern!r}; expected the head's scheme under the key 'head'")
    if HEAD not in recipe.skip and not head:
        raise ValueError(f"skip is {given['skip']!r}; expected {HEAD} in it, or a scheme under the key 'head'")
    return Options(recipe, a_quant, head, fuses)


def refuse_modes(config: Any) -> None:
    """`config` is the VllmConfig."""
    load, kernels, offload = config.load_config, config.kernel_config, config.offload_config
    refuse("VLLM_BATCH_INVARIANT", envs.VLLM_BATCH_INVARIANT)  # the order of a sum depends on the number of tokens
    refuse("--enable-lora", config.lora_config)
    refuse("--quantization-config", config.model_config.quantization_config)
    refuse("--enable-sleep-mode", config.model_config.enable_sleep_mode)
    refuse("--weight-transfer-config", config.weight_transfer_config)
    refuse("--cpu-offload-gb", offload.uva.cpu_offload_gb)
    refuse("--offload-group-size", offload.prefetch.offload_group_size)
    refuse(f"--load-format {load.load_format}", load.load_format not in _LOAD_FORMATS)
    refuse(f"--linear-backend {kernels.linear_backend}", kernels.linear_backend != "auto")
    refuse(f"--moe-backend {kernels.moe_backend}", kernels.moe_backend != "auto")


def refuse(what: str, is_set: object) -> None:
    if is_set:
        raise ValueError(f"{what} is not supported with --quantization {METHOD}")
