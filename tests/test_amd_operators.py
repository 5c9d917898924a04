"""The quantizers, norms and MoE routing with 64 lanes to a wave and AMD's conversions, on the wave model."""

import pytest
import test_norms as norms
import test_quantize_kernels as quantizers
import test_quantize_schemes as schemes
import torch
import wave_model
from amd_cases import moe_operands
from cases import values_of
from quant_routes import running_on

import ck_bquant as ck
from ck_bquant.gpu.target import AMD_ARCHS

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32

# The tests of the other machines, at the arguments where a wave's size or a flavour matters.
CHECKS = {
    "e4m3": (quantizers.test_mx_elements_and_roundings, "e4m3", "rceil", BF16, (70, 136)),
    "e5m2": (quantizers.test_mx_elements_and_roundings, "e5m2", "floor", FP16, (2, 65, 131)),
    "e4m3fnuz": (quantizers.test_mx_elements_and_roundings, "e4m3fnuz", "floor", FP32, (70, 136)),
    "e5m2fnuz": (quantizers.test_mx_elements_and_roundings, "e5m2fnuz", "rceil", BF16, (70, 136)),
    "rows": (quantizers.test_kernels_match_torch_ops, "fp8_row", FP16, (7, 2880), "R", "tight"),
    "tensor": (quantizers.test_kernels_match_torch_ops, "fp8_tensor", BF16, (70, 520), "R", "tight"),
    "blocks": (quantizers.test_kernels_match_torch_ops, "fp8_block", BF16, (140, 260), "C", "odd"),
    "given": (quantizers.test_given_scales, "fp8_tensor", (1, 1), FP32, 72),
    "groups": (quantizers.test_blocks_restart_at_each_group, [2 * group + group % 3 // 2 for group in range(70)]),
    "e4m3_back": (quantizers.test_round_trip_and_dequantize, "mxfp8", BF16),
    "e2m1_back": (quantizers.test_round_trip_and_dequantize, "mxfp4", FP32),
    "zeros": (schemes.test_kernels_match_torch_ops, "int4_g32_zp", BF16, (72, 136), "C", "tight"),
    "outer": (schemes.test_kernels_match_torch_ops, schemes.NVFP4, FP16, (70, 133), "R", "tight"),
    "norm": (norms.test_agrees_with_the_steps_run_apart, "fp8_row", BF16, FP32, (7, 2880), "padded", True),
}
# Only the FP8 conversions differ between the two chips.
ON_BOTH = ("e4m3", "e5m2", "e4m3fnuz", "given", "e4m3_back")


@pytest.mark.parametrize(("arch", "name"), [*(("gfx942", name) for name in CHECKS), *(("gfx950", n) for n in ON_BOTH)])
def test_quantizer(arch, name):
    check, *arguments = CHECKS[name]
    check(arch, *arguments)


@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_every_e4m3_byte_dequantizes_to_its_value_and_sign(arch):
    codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[None]
    with running_on(arch):
        values = ck.QuantTensor(codes, torch.ones(1, 8), element="e4m3", block=(1, 32)).dequantize()
    torch.testing.assert_close(values, codes.float(), rtol=0, atol=0, equal_nan=True)
    assert values[0, 0x80].signbit()


@pytest.mark.parametrize(("arch", "scheme", "a_quant"), [("gfx942", "int4_g32", None), ("gfx950", "mxfp4", "mxfp8")])
def test_moe(arch, scheme, a_quant):
    x, gate_up, down, ids, weights = moe_operands(scheme)

    def rounded(row):
        row = row.bfloat16()[None]
        return torch.from_numpy(values_of(ck.quantize(row, a_quant)))[0] if a_quant else row[0].double()

    expected = torch.zeros(x.shape, dtype=torch.float64)
    for token, slot in ((ids >= 0) & (ids < gate_up.shape[0])).nonzero().tolist():
        first, second = (torch.from_numpy(values_of(stack[int(ids[token, slot])])) for stack in (gate_up, down))
        gate, up = (first @ rounded(x[token])).chunk(2)
        expected[token] += weights[token, slot] * (second @ rounded(gate * gate.sigmoid() * up))

    with wave_model.running_cpu_tensors(wave_model.model_of(arch, multiprocessors=4)), wave_model.launches() as names:
        out = ck.moe(x, gate_up, down, ids, weights, a_quant=a_quant)
    assert {"dispatch", "combine"} <= {name.split("_")[1] for name in names}
    assert (out - expected).norm() < 1e-2 * expected.norm()
