"""What the planner picks, and that it compiles cleanly. None of this needs a GPU."""

import re
from dataclasses import replace

import pytest
import torch
import wave_model
from compiling import OTHER_NVIDIA_ARCHS, TUNED_ARCH, nvrtc_log, pairwise

import ck_bquant as ck
from ck_bquant.gpu.backend import GpuBackend, instances_of
from ck_bquant.gpu.gemm.pipelines import config_named
from ck_bquant.gpu.gemm.planner import all_choices, choose
from ck_bquant.gpu.jit.machine import Machine
from ck_bquant.gpu.sizes import bucket_of
from ck_bquant.gpu.target import Target
from ck_bquant.plan.validation import describe

LLAMA_SHAPES = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336)]
TOKENS = (1, 16, 64, 128, 256, 1024, 4096)
FORMATS = [
    ("int4_g128", None, torch.bfloat16),
    ("fp8_block", None, torch.bfloat16),
    ("int4_g128", "fp8_g128", torch.bfloat16),
    ("fp8_block", "fp8_g128", torch.bfloat16),
    ("mxfp8", "mxfp8", torch.bfloat16),
    ("int4_g32_zp", None, torch.float16),
]


def problem_of(scheme, a_quant, dtype, m, n, k):
    """On the meta device, with the weight as a GPU would preshuffle it."""
    w = ck.quantize(torch.empty(n, k, dtype=dtype, device="meta"), scheme)
    shuffle = GpuBackend(w.device, Machine(Target.named("sm_90a"))).choose_shuffle(w.description.element, w.block)
    x = torch.empty(m, k, dtype=dtype, device="meta")
    return describe(x, (w.shuffled(shuffle) if shuffle else w).mT, a_quant=a_quant)


def plan_for(arch, formats, m, shape, config=None):
    backend = GpuBackend(torch.device("meta"), Machine(Target.named(arch)))
    return backend.gemm_plan(problem_of(*formats, m, *shape), config)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_120"])
@pytest.mark.parametrize("formats", FORMATS, ids=str)
def test_small_and_large_batches_get_pipelines_of_their_own(arch, formats):
    chosen = {plan_for(arch, formats, m, shape).explanations[0].pipeline for m in TOKENS for shape in LLAMA_SHAPES}
    chosen -= {"vendor"}
    assert chosen == {"decode", "hopper" if arch == "sm_90a" else "multistage"}


@pytest.mark.parametrize(
    ("arch", "formats", "m", "shape", "config"),
    [
        *pairwise([TUNED_ARCH], FORMATS, TOKENS, LLAMA_SHAPES, [None]),
        *pairwise([TUNED_ARCH], FORMATS, [64], LLAMA_SHAPES[:1], ["portable"]),
        *pairwise(OTHER_NVIDIA_ARCHS, FORMATS, TOKENS, LLAMA_SHAPES, [None]),
    ],
    ids=str,
)
def test_default_configs_compile_without_spills(arch, formats, m, shape, config):
    for instance in instances_of([plan_for(arch, formats, m, shape, config)]):
        log = nvrtc_log(instance, arch)
        assert "spill stores" in log
        faults = re.findall(r"[1-9]\d* bytes spill stores|wgmma.mma_async instructions are serialized", log)
        assert not faults, instance.name


@pytest.mark.parametrize(("scheme", "a_quant", "dtype"), FORMATS[:4])
def test_warm_leaves_nothing_to_compile(scheme, a_quant, dtype):
    backend = GpuBackend(torch.device("meta"), wave_model.Recorder(Target.named("sm_90a")))
    backend.load(backend.gemm_plans_up_to(problem_of(scheme, a_quant, dtype, 1, 6144, 4096), 4096))
    sizes = [*range(1, 70), *range(70, 4097, 61), 4096]
    plans = (backend.gemm_plan(problem_of(scheme, a_quant, dtype, m, 6144, 4096)) for m in sizes)
    assert set(instances_of(plans)) <= backend.machine.instances
    assert sum(each.name.startswith(("decode", "hopper")) for each in backend.machine.instances) <= 32


def test_buckets_cover_every_m_closely():
    for m in range(1, 20000):
        assert m <= bucket_of(m) == bucket_of(bucket_of(m)) < (2 if m <= 64 else 1.25) * m


def test_every_config_keeps_its_name():
    configs = [
        each.pipeline.config for each in all_choices(problem_of(*FORMATS[3], 64, 512, 512), Target.named("sm_90a"))
    ]
    assert len({str(config) for config in configs}) == len(configs) > 100
    assert all(config_named(str(config)) == config for config in configs)


@pytest.mark.parametrize(
    ("formats", "name", "stages"),
    [
        (FORMATS[0], "hopper_m256_n128_k64_w8_s4_cast2_ahead512_raster2", 4),
        (FORMATS[2], "hopper_m128_n128_k128_w8_s7_split2_ahead256", 6),
        (FORMATS[2], "hopper_m48_n128_k128_w8_s6_occ2_ahead512", 6),
        (FORMATS[3], "hopper_m96_n256_k128_w8_s3_cast2_swap", 3),
        (FORMATS[3], "decode_m32_n32_k128_w8_s2_ahead1024", 2),
    ],
)
def test_stored_configs_run_with_as_many_stages_as_fit(formats, name, stages):
    config = choose(problem_of(*formats, 256, 4096, 4096), Target.named("sm_90a"), name).pipeline.config
    assert config == replace(config_named(name), stages=stages)
