"""The plugin, compiled and under CUDA graphs, against vLLM's own kernels on the same checkpoints.

All engines run side by side. Each checkpoint has a dense layer and one of experts, unless its case says otherwise.
"""

import re
from concurrent.futures import Future, ThreadPoolExecutor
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


class Case(NamedTuple):
    write: partial
    tolerance: float = WEIGHTS_ONLY
    dtype: str = "bfloat16"


def moe(kind, **options):
    return partial(checkpoint, kind=kind, architecture="vllm_wide_moe", **options)


CASES = {
    "ours_int4_g128": Case(moe("int4_g128")),
    "fp8_block": Case(moe("fp8_b128"), WITH_ACTIVATIONS),
    "gptq": Case(moe("gptq_g128")),
    "awq": Case(moe("awq"), dtype="float16"),
    "ours_fp8_row": Case(moe("fp8_row", a_quant="fp8_row"), WITH_ACTIVATIONS),
    "fp8_tensor": Case(moe("fp8_whole"), WITH_ACTIVATIONS),
    "handed_over": Case(partial(with_unsupported_layer), WITH_ACTIVATIONS),
    "ours_fp8_block": Case(moe("fp8_block", a_quant="fp8_g128"), WITH_ACTIVATIONS),
    "ours_int4_g32_zp": Case(moe("int4_g32_zp")),
    "ours_int8_row": Case(moe("int8_row")),
    "ours_mxfp4": Case(moe("mxfp4")),
}


class Runs(NamedTuple):
    path: object
    ours: Future
    vllms: Future


@pytest.fixture(scope="module")
def runs(request, tmp_path_factory):
    """Of the cases that were selected."""
    items = (item for item in request.session.items if item.module is request.module)
    names = dict.fromkeys(item.callspec.params["name"] for item in items)
    with ThreadPoolExecutor(2 * len(names)) as pool:
        ready = pool.submit(engine.context)
        paths = {name: CASES[name].write(tmp_path_factory.mktemp(name)) for name in names}
        ready.result()

        def start(name, **options):
            return pool.submit(engine.run_quietly, paths[name], requests=REQUESTS, dtype=CASES[name].dtype, **options)

        yield {
            name: Runs(paths[name], start(name, enforce_eager=False), start(name, quantization=None)) for name in names
        }


def finished(future):
    outcome = future.result()
    if not outcome.log_probabilities:
        print(outcome.log[-3000:], flush=True)
    assert outcome.log_probabilities, "the engine failed"
    return outcome


def check_close(what, outcome, expected, tolerance):
    found = errors(outcome, expected)
    print(f"{what}: median {found.median():.4f}, 90% {found.quantile(0.9):.4f}, worst {found.max():.4f}", flush=True)
    assert found.quantile(0.9) < tolerance and found.max() < max(3 * tolerance, 0.3)


@pytest.mark.parametrize("name", CASES)
def test_the_plugin_matches_vllms_own_kernels(runs, name):
    ours = finished(runs[name].ours)
    if name == "handed_over":
        assert re.search(r"runs 7 int8 linear layers\. vLLM runs .*1 o_proj on CompressedTensorsLinearMethod", ours.log)
    else:
        assert re.search(r"ck_bquant runs 6 \w+ linear layers, 1 \w+ expert layers", ours.log)
        expected = expected_of(ck.from_pretrained(runs[name].path, dtype=torch.float32), REQUESTS)
        check_close(f"{name}, against from_pretrained", ours, expected, CASES[name].tolerance)
    vllms = finished(runs[name].vllms)
    print(*sorted(set(re.findall(r"(?:Using|Selected) .*(?:Kernel|MoE).*", vllms.log))), sep="\n")
    check_close(f"{name}, against vLLM", ours, torch.tensor(vllms.log_probabilities), CASES[name].tolerance)
    assert "Graph capturing finished" in ours.log and "Dynamo bytecode transform time" in ours.log
    assert not re.findall(f"{engine.LATE_KERNEL}.*", ours.log)
