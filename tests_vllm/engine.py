"""Runs one of vLLM's engines in a process of its own. This module does not import ck_bquant."""

import faulthandler
import functools
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from random import Random
from typing import NamedTuple

ON_GPU = os.environ.get("VLLM_TARGET_DEVICE") != "cpu"
LATE_KERNEL = "a kernel was loaded while serving:"
DEADLINE = "CK_BQUANT_TEST_DEADLINE"
"""In seconds since the epoch. An engine that is still running then shows its stack, and ends."""
ENGINE = {
    "max_model_len": 64,
    "max_num_batched_tokens": 128,
    "max_num_seqs": 24,
    "kv_cache_memory_bytes": 1 << 26,
    "gpu_memory_utilization": 0.02,
    "enable_prefix_caching": False,
}
if ON_GPU:
    ENGINE |= {"attention_backend": "TRITON_ATTN", "kernel_config": {"enable_flashinfer_autotune": False}}
    ENGINE["compilation_config"] = {"cudagraph_capture_sizes": [1, 4, 24]}
else:
    ENGINE["compilation_config"] = {"custom_ops": ["none"]}

_PRELOADED = [
    *("vllm.entrypoints.llm", "vllm.v1.engine.core", f"vllm.v1.worker.{'gpu' if ON_GPU else 'cpu'}_worker"),
    *("vllm.model_executor.models.qwen3_moe", "torch._inductor.compile_fx"),
]


class Request(NamedTuple):
    """The engine must answer with `answer` each time, so that all engines see the same tokens."""

    prompt: list[int]
    answer: int = 7
    decode_steps: int = 0

    @property
    def tokens(self):
        return self.prompt + [self.answer] * self.decode_steps


REQUESTS = [[Request(list(range(3, 35)))]]
"""In batches."""


def mixed_requests(batch_sizes):
    """Prompts of many lengths, each followed by decode steps."""
    random = Random(0)
    return [
        [
            Request(random.choices(range(3, 100), k=random.randint(2, 40)), random.randrange(3, 100), 3)
            for _ in range(size)
        ]
        for size in batch_sizes
    ]


class Outcome(NamedTuple):
    log: str
    log_probabilities: list | None
    """Of every token, after each of the tokens of each request. None if the engine failed."""
    has_imported_us: bool


@functools.cache
def context():
    """Importing vLLM takes longer than a tiny engine runs, so each is forked from a process that has done it."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(_PRELOADED)
    probe = forks.Process(target=_use_device)  # which a fork cannot, if an import has started CUDA
    probe.start()
    probe.join()
    return multiprocessing.get_context("spawn") if probe.exitcode else forks


def _use_device():
    import torch

    torch.empty(1, device="cuda" if ON_GPU else "cpu")


def run(model, environment=None, requests=REQUESTS, **options):
    outcome = run_quietly(model, environment, requests, **options)
    print(outcome.log)  # pytest shows it if the test fails
    return outcome


def run_quietly(model, environment=None, requests=REQUESTS, **options):
    with tempfile.TemporaryDirectory() as folder:
        log, (reading, writing) = Path(folder) / "log", multiprocessing.Pipe(duplex=False)
        process = context().Process(
            target=_engine, args=(str(model), environment or {}, requests, options, log, writing)
        )
        process.start()
        writing.close()
        try:
            result = reading.recv()
            process.join(60)
        except EOFError:  # it crashed
            result = None, False
        finally:
            process.kill()
        return Outcome(log.read_text(), *result)


def _engine(model, environment, requests, options, log, results):
    with open(log, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(environment)
    faulthandler.dump_traceback_later(
        max(float(os.environ.get(DEADLINE, time.time() + 500)) - time.time(), 1), exit=True
    )
    found = None
    try:
        found = _log_probabilities(
            model, requests, {**ENGINE, "enforce_eager": True, "quantization": "ck_bquant", **options}
        )
    except Exception:
        traceback.print_exc()
    sys.stdout.flush()
    results.send((found, "ck_bquant" in sys.modules))


def _log_probabilities(model, requests, options):
    from vllm import LLM, ModelRegistry, SamplingParams

    for name in json.loads(Path(model, "config.json").read_text())["architectures"]:
        # Or vLLM would look at the class in a process of its own.
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())
    engine = LLM(model, skip_tokenizer_init=True, max_logprobs=-1, **options)
    if cache := sys.modules.get("ck_bquant.gpu.jit.cache"):
        path_of = cache.entry_path
        cache.entry_path = lambda instance, arch: print(LATE_KERNEL, instance.name) or path_of(instance, arch)
    try:
        rows, wanted = [], {"logprobs": -1, "prompt_logprobs": -1, "detokenize": False, "ignore_eos": True}
        for batch in requests:
            prompts = [{"prompt_token_ids": each.prompt} for each in batch]
            sampling = [
                SamplingParams(temperature=0, max_tokens=each.decode_steps + 1, logit_bias={each.answer: 100}, **wanted)
                for each in batch
            ]
            for request, answer in zip(batch, engine.generate(prompts, sampling, use_tqdm=False), strict=True):
                assert set(answer.outputs[0].token_ids) == {request.answer}
                rows += [*answer.prompt_logprobs[1:], *answer.outputs[0].logprobs]
        return [[row[token].logprob for token in sorted(row)] for row in rows]
    finally:
        engine.llm_engine.engine_core.shutdown()
