"""What we save, in vLLM without the plugin. test_gpu.py runs its kernels on some of these."""

import engine
import pytest
import torch
from models import checkpoint
from safetensors.torch import load_file
from stubbed_kernels import SAVE_TO, STUB, UNSET_BYTE

pytestmark = [pytest.mark.cpu, pytest.mark.timeout(600)]

MOE, DENSE = "vllm_wide_moe", "vllm_wide"
CASES = [
    (MOE, "int4_g128", None),
    (MOE, "int4_g32_zp", None),
    (MOE, "int8_row", None),
    (MOE, "int8_g128", None),
    (MOE, "int3_g128", None),
    (DENSE, "int6_g64_zp", None),
    (MOE, "int8_row", "int8_row"),
    (MOE, "fp8_tensor", "fp8_tensor"),
    (MOE, "fp8_row", "fp8_row"),
    (MOE, "fp8_block", "fp8_g128"),
    (MOE, "mxfp8", "mxfp8"),
    (MOE, "mxfp4", None),
    (MOE, "nvfp4", None),
    (MOE, "nvfp4", "nvfp4"),
    (MOE, "mxfp4", "mxfp4"),
    (DENSE, "fp8_block", None),
    (DENSE, "fp8_tensor", None),
    (MOE, {"*.o_proj": "int8_row", "lm_head": "int4_g64", "*": "int4_g128"}, None),
    ("vllm_mixtral", "int4_g32", None),
]


def total(tensors, dtypes):
    return sum(each.double().abs().sum().item() for name, each in tensors.items() if each.dtype in dtypes)


@pytest.mark.parametrize(("architecture", "scheme", "a_quant"), CASES, ids=str)
def test_vllm_takes_every_tensor_and_lacks_none(tmp_path, architecture, scheme, a_quant):
    path = checkpoint(tmp_path, scheme, architecture, a_quant=a_quant)
    outcome = engine.run(path, {STUB: "1", SAVE_TO: str(tmp_path / "loaded")}, quantization=None, dtype="bfloat16")
    assert "InterruptedError: loaded" in outcome.log
    loaded, stored = torch.load(tmp_path / "loaded"), load_file(path / "model.safetensors")
    unset = {
        name for name, each in loaded.items() if each.numel() and (each.view(-1).view(torch.uint8) == UNSET_BYTE).all()
    }
    unused = ("g_idx", ".attn.", *["input_global_scale"] * (a_quant is None))
    assert not [name for name in unset if not any(word in name for word in unused)]
    loaded = {name: each for name, each in loaded.items() if name not in unset and "shape" not in name}
    codes, floats = (torch.int32, torch.int8, torch.uint8, torch.float8_e4m3fn), (torch.bfloat16, torch.float32)
    assert total(loaded, codes) == pytest.approx(total(stored, codes), rel=1e-12)
    scales = [
        {name: each for name, each in side.items() if "scale" in name and "input" not in name}
        for side in (loaded, stored)
    ]
    assert total(scales[0], floats) == pytest.approx(total(scales[1], floats), rel=2**-8)  # as bf16 rounds


def test_vllm_stops_at_experts_that_it_would_pass_over(tmp_path):
    outcome = engine.run(checkpoint(tmp_path, "int4_g32", "vllm_oss"), quantization=None)
    assert outcome.log_probabilities is None and "needs ck_bquant.from_pretrained" in outcome.log
