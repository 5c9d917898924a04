"""The most host memory that from_pretrained holds, against its bound: the loaded model, one shard and one dense layer.

Each load runs in a fresh process, and counts every resident page, those of mapped files too.
The exit status is 1 if a load goes over the bound.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import ck_bquant as ck


def config_of(kind, hidden, layers):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": 4, "num_key_value_heads": 4}
    if kind == "dense":
        return transformers.LlamaConfig(**sizes, vocab_size=1024, intermediate_size=4 * hidden)
    return transformers.Qwen3MoeConfig(**sizes, vocab_size=1024, num_experts=16, moe_intermediate_size=hidden // 2)


def write(folder, config):
    """Returns the bytes of one dense decoder layer, which is also the size of a shard."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(1)  # the values do not matter, and random ones are slow to make
    layer = sum(parameter.nbytes for parameter in model.model.layers[0].parameters())
    model.save_pretrained(folder / "bf16", max_shard_size=layer)
    ck.quantize_model(model, "int4_g128").save_pretrained(folder / "int4_g128", max_shard_size=layer)
    return layer


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder, warm_up, scheme):
    """Returns the growth of the peak, and the size of the model."""
    torch.set_num_threads(1)
    ck.from_pretrained(warm_up, scheme=scheme)  # imports and library code are no part of a model
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    model = ck.from_pretrained(folder, scheme=scheme)
    return resident("VmHWM") - before, model.get_memory_footprint()


def in_new_process(function, *arguments):
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        return pool.apply(function, arguments)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hidden", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--models", nargs="+", choices=["dense", "moe"], default=["dense", "moe"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    multiprocessing.set_forkserver_preload(["ck_bquant.checkpoints.hooks"])

    print("| Model | Checkpoint | Files, MB | Loaded model, MB | Peak, MB | Bound, MB |\n|---|---|---|---|---|---|")
    is_over = False
    for kind in options.models:
        with tempfile.TemporaryDirectory() as name:
            large, small = Path(name, "large"), Path(name, "small")
            layer = write(large, config_of(kind, options.hidden, options.layers))
            write(small, config_of(kind, 256, 1))
            for stored, scheme in (("bf16", "int4_g128"), ("int4_g128", None)):
                peak, size = in_new_process(measure, large / stored, small / stored, scheme)
                shards = [file.stat().st_size for file in (large / stored).glob("*.safetensors")]
                bound = size + max(shards) + layer
                is_over |= peak > bound
                cells = [kind, stored, *(f"{each / 1e6:.0f}" for each in (sum(shards), size, peak, bound))]
                print(f"| {' | '.join(cells)} |", flush=True)
    return int(is_over)


if __name__ == "__main__":
    sys.exit(main())
