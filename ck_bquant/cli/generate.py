"""ck-bquant generate."""

import importlib
import time
import warnings
from typing import Annotated, Any

import torch
import typer

from ck_bquant.cli.common import (
    DeviceOption,
    DtypeOption,
    SchemeOption,
    describe_device,
    device_named,
    dtype_named,
    megabytes,
    stderr,
)
from ck_bquant.nn import QuantLinear, quantize_model, warm
from ck_bquant.scheme import Scheme, as_scheme


def generate(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A language model's Hugging Face name, or its folder.")],
    scheme: SchemeOption = "int4_g32",
    prompt: Annotated[str, typer.Option(help="What to ask.")] = "What is the capital of France?",
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 64,
    dtype: DtypeOption = "bf16",
    device: DeviceOption = "auto",
) -> None:
    """Quantize a language model and answer a prompt with it, decoding greedily."""
    chosen, activations, place = as_scheme(scheme), dtype_named(dtype), device_named(device)
    if not prompt.strip():
        raise ValueError("prompt is empty; expected some text")
    transformers = _import_transformers()
    network, tokenizer = _load(transformers, model, activations)

    dense_size = network.get_memory_footprint()
    # Quantizing comes before the move, so the GPU never has to hold the dense model.
    count = _quantize(network, chosen)
    network.to(place)
    sizes = f"{megabytes(dense_size)} -> {megabytes(network.get_memory_footprint())}"
    stderr.print(f"{count} layers in {scheme}: {sizes}, on {describe_device(place)}", style="dim")

    inputs = _encode(tokenizer, prompt).to(place)
    prompt_length = inputs["input_ids"].shape[1]
    with stderr.status("Preparing kernels"):
        warm(network, prompt_length)
    start = time.perf_counter()
    output = network.generate(
        input_ids=inputs["input_ids"],
        attention_mask=inputs.get("attention_mask"),
        max_new_tokens=max_new_tokens,
        do_sample=False,
        streamer=transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True),
    )
    tokens, seconds = output.shape[1] - prompt_length, time.perf_counter() - start
    stderr.print(f"{tokens} tokens in {seconds:.2f} s ({tokens / seconds:.1f} a second)", style="dim")


def _import_transformers() -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError as error:
        raise ImportError(f"generate needs transformers: pip install 'transformers>=5.17' ({error})") from error


def _load(transformers: Any, name: str, dtype: torch.dtype) -> tuple[Any, Any]:
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise ValueError("it is already quantized; expected a checkpoint with dense weights")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        network = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the model {name!r}: {error}") from error
    return network, tokenizer


def _quantize(network: torch.nn.Module, scheme: Scheme) -> int:
    """Quantizes in place, and returns the number of quantized layers."""
    with stderr.status("Quantizing"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        quantize_model(network, scheme)
    for warning in caught:
        stderr.print(f"warning: {warning.message}", style="yellow")
    return sum(isinstance(module, QuantLinear) for module in network.modules())


def _encode(tokenizer: Any, prompt: str) -> Any:
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
