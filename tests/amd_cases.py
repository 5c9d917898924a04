"""Cases for AMD's GPUs, each with the MFMA instruction that it should run on gfx942 and on gfx950."""

import torch
from cases import Case

import ck_bquant as ck

BF16 = ("v_mfma_f32_16x16x16_bf16", "v_mfma_f32_16x16x32_bf16")
FP16 = ("v_mfma_f32_16x16x16_f16", "v_mfma_f32_16x16x32_f16")
FP32 = ("v_mfma_f32_16x16x4_f32",) * 2
SCALED = "v_mfma_scale_f32_16x16x128_f8f6f4"


def fp8(weights, tokens):
    return f"v_mfma_f32_16x16x32_{weights}_{tokens}"


SHAPE = (37, 85, 301)
W4A16 = Case("int4", "RSR", shape=SHAPE, bias="bf16")
W8A8 = Case("e4m3", "RCR", (128, 16), "fp32", "e4m3", SHAPE, out="fp32")
MX = Case("e4m3", "RCR", (32, 1), "e8m0", "e4m3", SHAPE, a_block=(1, 32), a_scale="e8m0", out="fp32")
RAGGED = (3, 0, 21, 1, 0, 9)

# All eight layouts, each in another format.
LAYOUTS = {
    W4A16.but(layout="RRR", element="pk_int4", zeros=True, storage="odd"): BF16,
    W4A16.but(layout="RRC", element="e4m3fnuz", a="fp16", block=(64, 8), out_order="C"): FP16,
    W4A16.but(layout="RCR", element="e5m2", a="fp32", block=(7, 3), scale="e4m3", bias="fp32"): FP32,
    W8A8.but(layout="RCC"): (fp8("fp8", "fp8"),) * 2,
    W8A8.but(layout="CRR", element="e4m3fnuz", a="e5m2fnuz", block=(32, 1)): (fp8("fp8", "bf8"), BF16[1]),
    W8A8.but(layout="CRC", element="e5m2", a_block=(4, 64), others="odd"): (BF16[0], fp8("bf8", "fp8")),
    MX.but(layout="CCR", out="fp16"): (fp8("fp8", "fp8"), SCALED),
    W8A8.but(layout="CCC", element="int4", block=(96, 1), zeros=True, a="e5m2"): (BF16[0], fp8("fp8", "bf8")),
}
FORMATS = {
    **LAYOUTS,
    W4A16: BF16,
    W4A16.but(a="fp16", scale="fp16", block=(32, 1), zeros=True): FP16,
    W8A8.but(element="int4", layout="RSR", block=(128, 1), a="e4m3fnuz"): (fp8("fp8", "fp8"), BF16[1]),
    W8A8.but(element="e5m2fnuz", a="e5m2fnuz", block=(-1, 1), a_block=(1, -1)): (fp8("bf8", "bf8"), BF16[1]),
    W8A8.but(element="int8", a="int8"): BF16,
    MX.but(element="e2m1", layout="RSC", a="e5m2"): (BF16[0], SCALED),
    MX.but(element="e5m2", layout="RRR", block=(64, 4)): (BF16[0], SCALED),
    MX.but(element="e2m1", a="e2m1"): (fp8("fp8", "fp8"), SCALED),
}
FUSED = {
    W4A16.but(groups=RAGGED, activation="swiglu", shape=(37, 192, 136)): BF16,
    MX.but(groups=RAGGED, activation="clamped_swiglu", shape=(40, 86, 160), bias="fp32"): (fp8("fp8", "fp8"), SCALED),
    W8A8.but(groups=RAGGED, layout="CRC", a="bf16", a_quant="fp8_g128", out="bf16"): (fp8("fp8", "fp8"),) * 2,
}


def moe_operands(scheme, *, experts=300, tokens=9, hidden=64, top_k=3):
    """The arguments of `moe`, with ids from beyond both ends, and more experts than a wave adds up at once."""
    generator = torch.Generator().manual_seed(0)
    x, gate_up, down = (
        torch.randn(shape, generator=generator).bfloat16()
        for shape in ((tokens, hidden), (experts, 2 * hidden, hidden), (experts, hidden, hidden))
    )
    choices = torch.tensor([-1, 0, 255, 256, experts - 1, experts])
    ids = choices[torch.randint(len(choices), (tokens, top_k), generator=generator)]
    weights = torch.rand(tokens, top_k, generator=generator)
    return x, ck.quantize(gate_up / 8, scheme), ck.quantize(down / 8, scheme), ids, weights
