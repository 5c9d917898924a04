"""Times vLLM's engine with and without the plugin, on random weights, and writes a CSV.

python benchmarks/serving.py --out serving.csv
python benchmarks/serving.py --cases llama_w4a16 --contenders ours --layers 4 --timeline

The engines of one contender start side by side, and then take turns. All four cases need 75 GB together.
"""

import argparse
import json
import math
import multiprocessing
import os
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

_COMMON = {"max_position_embeddings": 8192, "rms_norm_eps": 1e-5, "hidden_act": "silu", "dtype": "bfloat16"}
MODELS = {
    "llama": {  # Llama 3 8B
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "qwen": {  # Qwen3-30B-A3B
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
}
_INT4 = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 128}
FORMATS = {
    "w4a16": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _INT4}},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    },
    "fp8": {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
        "modules_to_not_convert": [f"model.layers.{layer}.mlp.gate" for layer in range(48)],
    },
}
CASES = [f"{model}_{form}" for model in MODELS for form in FORMATS]
# In this order, the first fills the kernel cache for the second.
CONTENDERS: dict[str, dict[str, Any] | None] = {
    "quantized_head": {"head": "int4_g128"},
    "ours": {},
    "vllm": None,
    "unfused": {"fuse": False},
}
BATCHES = (1, 16, 64)
DECODE_PROMPT, FEW_STEPS, MANY_STEPS = 32, 8, 136
PREFILL_BATCH, PREFILL_PROMPT = 32, 500
_CACHE_BYTES = 3 << 29  # holds the largest batch's tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS)[:3])
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--engine", type=json.loads, default={}, help="more arguments for vllm.LLM, as JSON")
    parser.add_argument("--timeline", action="store_true", help="write each batch's kernels beside the CSV")
    parser.add_argument("--out", type=Path, default=Path("serving.csv"))
    options = parser.parse_args()
    # With random weights, all tokens would choose the same experts.
    os.environ["VLLM_MOE_ROUTING_SIMULATION_STRATEGY"] = "uniform_random"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that this process sees the engine's memory
    os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"

    rows = []
    for contender in options.contenders:
        rows += _round(contender, options)
        pd.DataFrame(rows).to_csv(options.out, index=False)
    table = pd.DataFrame(rows).set_index(["contender", "case"])
    print(table.round(3).to_string())
    if "vllm" in options.contenders:
        print("\nvLLM's time over each contender's:")
        times = pd.DataFrame({"decode": table["decode_ms"], "prefill": 1 / table["prefill_tokens_per_s"]})
        print(
            times[table.index.get_level_values(0) != "vllm"].rdiv(times.loc["vllm"], level="case").round(2).to_string()
        )


def _round(contender: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["vllm.entrypoints.llm", "vllm.v1.engine.core"])
    pipes, processes, rows, folder = {}, [], [], tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    for case in options.cases:
        pipes[case], theirs = context.Pipe()
        processes.append(
            context.Process(target=_serve, args=(case, contender, options, Path(folder.name, case), theirs))
        )
        processes[-1].start()
        theirs.close()
    started = {case: _answer(pipe) for case, pipe in pipes.items()}
    for case, pipe in pipes.items():
        if started[case]:
            pipe.send("go")
        rows.append({"contender": contender, "case": case, **started[case], **_answer(pipe)})
        print(rows[-1], flush=True)
    for process in processes:
        process.kill()
        process.join()
    folder.cleanup()
    return rows


def _answer(pipe: Any) -> dict[str, float]:
    """Empty if the engine has failed, and so has printed why."""
    try:
        return pipe.recv()
    except EOFError:
        return {}


def _serve(case: str, contender: str, options: argparse.Namespace, folder: Path, pipe: Any) -> None:
    import torch

    folder.mkdir()
    for cache in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):  # so that no engine gains from an earlier one's
        os.environ[cache] = str(folder / cache)
    peaks = _watch_peaks(torch)
    start = time.perf_counter()
    engine = _engine(case, CONTENDERS[contender], options, folder)
    pipe.send({"start_s": time.perf_counter() - start})
    pipe.recv()
    steps = {}
    for batch in BATCHES:
        few, many = (_seconds(engine, batch, DECODE_PROMPT, count) for count in (FEW_STEPS, MANY_STEPS))
        steps[f"batch_{batch}_ms"] = (many - few) / (MANY_STEPS - FEW_STEPS) * 1e3
    figures = {
        **steps,
        "decode_ms": math.prod(steps.values()) ** (1 / len(steps)),
        "prefill_tokens_per_s": PREFILL_BATCH * PREFILL_PROMPT / _seconds(engine, PREFILL_BATCH, PREFILL_PROMPT, 1),
        "peak_gb": max([*peaks, torch.cuda.max_memory_allocated()]) / 1e9,
    }
    if options.timeline:
        _write_timeline(engine, options.out.with_name(f"{case}_{contender}.csv"))
    pipe.send(figures)


def _watch_peaks(torch: Any) -> list[int]:
    """vLLM resets the allocator's peak as it starts."""
    peaks = []

    def note_and_reset(reset: Any, *device: Any) -> None:
        peaks.append(torch.cuda.max_memory_allocated())
        reset(*device)

    for module in (torch.cuda, torch.accelerator):
        module.reset_peak_memory_stats = partial(note_and_reset, module.reset_peak_memory_stats)
    return peaks


def _engine(case: str, ours: dict[str, Any] | None, options: argparse.Namespace, folder: Path) -> Any:
    from vllm import LLM

    model, form = case.split("_")
    config = {**MODELS[model], **_COMMON, "quantization_config": FORMATS[form]}
    if options.layers:
        config["num_hidden_layers"] = options.layers
    arguments = {
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": False,
        "max_model_len": 512,
        "max_num_seqs": max(BATCHES),
        "max_num_batched_tokens": 2048,
        "kv_cache_memory_bytes": _CACHE_BYTES,
        "gpu_memory_utilization": 0.01,  # with a size for the cache, it only asks for this much to be free
        "compilation_config": {"cudagraph_capture_sizes": list(BATCHES)},
        **({} if ours is None else {"quantization": "ck_bquant", "additional_config": {"ck_bquant": dict(ours)}}),
    }
    (folder / "config.json").write_text(json.dumps(config))
    return LLM(str(folder), **arguments | options.engine)


def _seconds(engine: Any, batch: int, prompt: int, steps: int, repeats: int = 3) -> float:
    from vllm import SamplingParams

    prompts = [{"prompt_token_ids": list(range(first, first + prompt))} for first in range(batch)]
    sampling = SamplingParams(temperature=0, max_tokens=steps, ignore_eos=True, detokenize=False)
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        engine.generate(prompts, sampling, use_tqdm=False)
        times.append(time.perf_counter() - start)
    return min(times)


def _write_timeline(engine: Any, path: Path) -> None:
    from torch.profiler import ProfilerActivity, profile

    runs = {f"batch {batch}": (batch, DECODE_PROMPT, FEW_STEPS) for batch in BATCHES}
    rows = []
    for label, sizes in (runs | {"prefill": (8, PREFILL_PROMPT, 1)}).items():
        with profile(activities=[ProfilerActivity.CUDA]) as recorded:
            _seconds(engine, *sizes, repeats=1)
        events = (each for each in recorded.profiler.kineto_results.events() if each.device_type().name == "CUDA")
        rows += [(label, each.name()[:80], each.start_ns(), each.duration_ns()) for each in events]
    pd.DataFrame(rows, columns=["run", "kernel", "start_ns", "ns"]).to_csv(path, index=False)


if __name__ == "__main__":
    main()
