"""keep_ahead: the first call of a GEMM or a norm compiles it for every M."""

import pytest
import torch
from wave_model import Recorder, running_cpu_tensors

import ck_bquant as ck
from ck_bquant.gpu.target import Target
from ck_bquant.ops.eager import ahead


@pytest.mark.parametrize(("scheme", "a_quant"), [("int4_g128", None), ("fp8_block", "fp8_g128")])
def test_later_sizes_need_no_other_kernel(monkeypatch, scheme, a_quant):
    monkeypatch.setattr(ahead, "_max_rows", 0)
    monkeypatch.setattr(ahead, "_prepared", set())
    recorder, gain = Recorder(Target.named("sm_90a")), torch.ones(512, dtype=torch.bfloat16)
    weight = ck.quantize(torch.zeros(1024, 512), scheme)

    def block(rows):
        x = torch.zeros(rows, 512, dtype=torch.bfloat16)
        normed = ck.rms_norm_quantize(x, gain, a_quant, eps=1e-5) if a_quant else ck.rms_norm(x, gain, eps=1e-5)
        ck.linear(normed, weight, activation="swiglu")

    with running_cpu_tensors(recorder):
        ahead.keep_ahead(300)
        block(300)
        prepared = set(recorder.instances)
        for rows in range(1, 300, 3):
            block(rows)
    assert recorder.instances == prepared and len(prepared) > 3


@pytest.mark.parametrize("first_rows", [1, 2048])
@pytest.mark.parametrize("scheme", [None, "fp8_g128"])
def test_a_norm_is_prepared_for_few_tokens_and_for_many(monkeypatch, scheme, first_rows):
    monkeypatch.setattr(ahead, "_max_rows", 0)
    monkeypatch.setattr(ahead, "_prepared", set())
    recorder, gain = Recorder(Target.named("sm_90a")), torch.ones(4096, dtype=torch.bfloat16)

    def norm(rows):
        x = torch.empty(rows, 4096, dtype=torch.bfloat16)
        ck.add_rms_norm_quantize(x, x, gain, scheme, eps=1e-5) if scheme else ck.add_rms_norm(x, x, gain, eps=1e-5)

    with running_cpu_tensors(recorder):
        ahead.keep_ahead(2048)
        norm(first_rows)
        prepared = set(recorder.instances)
        for rows in (1, 7, 512, 513, 2048):
            norm(rows)
    assert recorder.instances == prepared
