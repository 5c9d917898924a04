"""The plugin, compiled and under CUDA graphs, against vLLM's own kernels on the same checkpoints.

All engines run side by side. Each checkpoint has a dense layer and one of experts, unless its case says otherwise.
"""

import re
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from typing import NamedTuple

import engine
import pytest
import torch
from models import checkpoint, errors, expected_of, with_unsupported_layer

import ck_bquant as ck

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(900)]

REQUESTS = engine.mixed_requests([1, 3, 20])
# For 9 positions in 10; a router's close call may move the others. Rounding to bf16 may decide an activation's code.
WEIGHTS_ONLY, WITH_ACTIVATIONS = 0.05, 0.2

_TRITON_EXPERTS = "moe_wna16"  # each kind of Marlin's experts takes about a minute to start on an H100


class Case(NamedTuple):
    write: partial
    tolerance: float = WEIGHTS_ONLY
    vllms_method: str | None = None


def moe(kind, **options):
    return partial(checkpoint, kind=kind, architecture="vllm_wide_moe", **options)


CASES = {
    "ours_int4_g128": Case(moe("int4_g128")),
    "fp8_block": Case(moe("fp8_b128"), WITH_ACTIVATIONS),
    "gptq": Case(moe("gptq_g128"), vllms_method=_TRITON_EXPERTS),
    "awq": Case(moe("awq"), vllms_method=_TRITON_EXPERTS),
    "ours_fp8_row": Case(moe("fp8_row", a_quant="fp8_row"), WITH_ACTIVATIONS),
    "fp8_tensor": Case(moe("fp8_whole"), WITH_ACTIVATIONS),
    "handed_over": Case(partial(with_unsupported_layer), WITH_ACTIVATIONS),
    "ours_fp8_block": Case(moe("fp8_block", a_quant="fp8_g128"), WITH_ACTIVATIONS),
    "ours_int4_g32_zp": Case(moe("int4_g32_zp")),
    "ours_int8_row": Case(moe("int8_row")),
    "ours_mxfp4": Case(moe("mxfp4")),
    "ours_nvfp4": Case(moe("nvfp4")),
}


class Result(NamedTuple):
    ours: engine.Outcome
    vllms: engine.Outcome
    expected: torch.Tensor | None
    """By `from_pretrained`, if it reads the checkpoint."""

    def errors(self):
        references = {"from_pretrained": self.expected, "vLLM": self.vllms.log_probabilities}
        return {
            name: errors(self.ours, torch.as_tensor(values))
            for name, values in references.items()
            if values is not None and self.ours.log_probabilities
        }


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Of the cases that were selected. Each is printed as soon as its engines have ended."""
    items = (item for item in request.session.items if item.module is request.module)
    names = dict.fromkeys(item.callspec.params["name"] for item in items)
    run, found = partial(engine.run_quietly, requests=REQUESTS, dtype="bfloat16"), {}
    with ThreadPoolExecutor(3 * len(names)) as pool:
        ready = pool.submit(engine.context)
        paths = {name: CASES[name].write(tmp_path_factory.mktemp(name)) for name in names}
        expected = {
            name: expected_of(ck.from_pretrained(path, dtype=torch.float32), REQUESTS)
            for name, path in paths.items()
            if name != "handed_over"
        }
        ready.result()

        def run_both(name):
            vllms = pool.submit(run, paths[name], quantization=CASES[name].vllms_method)
            return name, Result(run(paths[name], enforce_eager=False), vllms.result(), expected.get(name))

        for future in as_completed([pool.submit(run_both, name) for name in names]):
            name, found[name] = future.result()
            report(name, found[name])
    return found


def report(name, result):
    print(f"\n{name}:", *sorted(set(re.findall(r"\w+Kernel(?= for)|\S+ \w+ MoE backend", result.vllms.log))))
    for reference, found in result.errors().items():
        print(
            f"against {reference}: median {found.median():.4f}, 90% {found.quantile(0.9):.4f}, worst {found.max():.4f}"
        )
    for outcome in (result.ours, result.vllms):
        if not outcome.log_probabilities:
            print(
                f"the engine {'with' if outcome is result.ours else 'without'} the plugin failed:", outcome.log[-6000:]
            )
    print(*re.findall(f"{engine.LATE_KERNEL}.*", result.ours.log), sep="\n", flush=True)


@pytest.mark.parametrize("name", CASES)
def test_the_plugin_matches_vllms_own_kernels(results, name):
    result, tolerance = results[name], CASES[name].tolerance
    assert result.ours.log_probabilities and result.vllms.log_probabilities, "an engine failed"
    for found in result.errors().values():
        assert found.quantile(0.9) < tolerance and found.max() < max(3 * tolerance, 0.3)
    log = result.ours.log
    if name == "handed_over":
        assert re.search(r"runs 7 int8 linear layers\. vLLM runs .*1 o_proj on CompressedTensorsLinearMethod", log)
    else:
        assert re.search(r"ck_bquant runs 6 \w+ linear layers, 1 \w+ expert layers", log)
    assert "Graph capturing finished" in log and "Dynamo bytecode transform time" in log
    assert not re.findall(f"{engine.LATE_KERNEL}.*", log)
