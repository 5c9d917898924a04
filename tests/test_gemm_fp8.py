"""Quantized A: CK_TILE's AQuant, ABQuant, RowCol and Tensor modes, and `a_quant`."""

import numpy as np
import pytest
import reference
import torch
from cases import Case, build, check, to_float64, values_of
from routes import CPU, DECODE, HOPPER, MULTISTAGE, PLANNED, PORTABLE, on, on_pairs, routes_of

import ck_bquant as ck

W4A8 = Case("int4", "RSR", a="e4m3")
W8A8 = Case("e4m3", "RCR", (128, 128), "fp32", "e4m3")
MX = Case("e4m3", "RCR", (32, 1), "e8m0", "e4m3", a_block=(1, 32), a_scale="e8m0")
ROW_COL = Case("e4m3", "RCR", (-1, 1), "fp32", "e4m3", a_block=(1, -1))

ALONG_K = [
    W4A8.but(shape=(70, 264, 520), bias="bf16"),
    W4A8.but(shape=(9, 141, 333), layout="CSC", block=(32, 1), zeros=True, out="fp32", a_block=(1, -1)),
    W4A8.but(shape=(21, 136, 416), element="pk_int4", layout="RCC", block=(64, 8), zeros=True, a="e5m2", out="fp16"),
    W4A8.but(shape=(3, 200, 640), layout="RCR", block=(128, 128), a_block=(4, 256), a_scale="bf16", others="odd"),
    W8A8.but(shape=(135, 272, 384), out="fp32"),
    W8A8.but(shape=(1, 300, 1100), element="e5m2", block=(128, 64), a_block=(128, 128), out_order="C"),
    MX.but(shape=(40, 130, 270), out="fp16"),
    MX.but(shape=(5, 144, 288), element="e2m1", layout="RSC", a="e5m2"),
    ROW_COL.but(shape=(65, 168, 259), bias="fp32"),
    ROW_COL.but(shape=(17, 129, 145), block=(-1, -1), a_block=(-1, -1), layout="CCC"),
]
ACROSS_K = [
    W4A8.but(shape=(37, 261, 390), layout="RRR", zeros=True, out="fp32"),
    W4A8.but(shape=(66, 152, 263), element="pk_int4", layout="CRC"),
    MX.but(shape=(7, 135, 230), element="e2m1", layout="RRC", out="fp32"),
    W8A8.but(shape=(50, 300, 530), layout="CRR", a="e5m2"),
]
# No FP8 unit takes these, so A is widened.
WIDENED = [
    W8A8.but(shape=(33, 88, 490), a="e4m3fnuz", element="e4m3fnuz"),
    W8A8.but(shape=(12, 70, 200), a="e5m2fnuz", element="e5m2"),
    ROW_COL.but(shape=(20, 75, 208), a="int8", element="int8"),
    W8A8.but(shape=(19, 64, 256), a="int4", block=(-1, -1)),
    W4A8.but(shape=(6, 64, 192), a_block=(3, 7)),
]
ON_THE_WAY_IN = [
    W4A8.but(shape=(2, 150, 528), a="bf16", a_quant="fp8_g128"),
    W4A8.but(shape=(130, 150, 300), a="fp16", a_quant="fp8_row", layout="CCR"),
    MX.but(shape=(1, 130, 416), a="fp16", a_quant="mxfp8"),
    MX.but(shape=(90, 130, 270), a="bf16", a_quant="mxfp8_e5m2"),
    W8A8.but(shape=(11, 200, 384), a="fp32", a_quant="fp8_tensor"),
    W4A8.but(shape=(70, 72, 2100), a="bf16", a_quant="fp8_tensor"),
]
FORMATS = [
    *((route, case) for case in ALONG_K for route in (CPU, *DECODE, *HOPPER, MULTISTAGE[1])),
    *((MULTISTAGE[0], case) for case in ALONG_K[::3]),
    *((route, case) for case in ACROSS_K for route in (CPU, *HOPPER)),
    *((route, case) for case in (ALONG_K[0], ALONG_K[6], ACROSS_K[3]) for route in PORTABLE),
    *((route, case) for case in (*WIDENED, *ON_THE_WAY_IN) for route in PLANNED),
]

SCHEDULES = {
    "hopper_m256_n128_k128_w8_s3": W4A8.but(shape=(530, 264, 520)),
    "hopper_m128_n256_k128_w8_s3_cast2": W8A8.but(shape=(260, 600, 640), bias="bf16"),
    "hopper_m128_n64_k128_w4_s2": W4A8.but(shape=(100, 600, 260)),
    "hopper_m192_n128_k128_w8_s2": ROW_COL.but(shape=(400, 136, 400)),
    "hopper_m80_n192_k128_w12_s3": W8A8.but(shape=(170, 400, 520)),
    "hopper_m64_n64_k128_w4_s4_split2_occ2": MX.but(shape=(70, 136, 1300)),
    "hopper_m8_n128_k256_w4_s3_split3": W4A8.but(shape=(13, 200, 1800)),
    "hopper_m256_n128_k128_w8_s3_cast2_swap": W8A8.but(shape=(300, 600, 520), bias="bf16"),
    "hopper_m96_n256_k128_w8_s3_swap": W8A8.but(shape=(270, 392, 400), layout="CCC", a="e5m2"),
    "hopper_m16_n64_k256_w4_s3_split2_swap": W8A8.but(shape=(70, 136, 900), bias="fp32", out="fp32"),
    "hopper_m48_n128_k128_w8_s3_swap": W8A8.but(shape=(1, 200, 300), block=(64, 32), a="fp16", a_quant="fp8_row"),
    "hopper_m208_n128_k128_w8_s3_swap": ROW_COL.but(shape=(150, 424, 400), bias="bf16"),
    "hopper_m256_n128_k128_w8_s2_cast2_swap": W8A8.but(shape=(300, 768, 520), activation="swiglu", bias="bf16"),
    "hopper_m256_n128_k128_w8_s3_swap": W8A8.but(shape=(140, 704, 400), block=(64, 32), activation="geglu"),
    "hopper_m32_n64_k128_w4_s3_split3_swap": W8A8.but(shape=(70, 256, 900), activation="swiglu", bias="fp32"),
    "hopper_m128_n128_k128_w4_s3_swap": ROW_COL.but(shape=(150, 320, 400), activation="swiglu", out="fp32"),
    "hopper_m80_n64_k128_w4_s3_swap": W8A8.but(shape=(70, 200, 300), activation="gelu", bias="bf16"),
    "hopper_m144_n128_k128_w8_s3": W4A8.but(shape=(300, 136, 400), scale="fp32", zeros=True),
    "hopper_m128_n128_k128_w8_s3_wide": MX.but(shape=(140, 136, 300), a="bf16", a_quant="mxfp8"),
    "decode_m1_n16_k128_w4_s2_qin": W4A8.but(shape=(2, 150, 1700), a="bf16", a_quant="fp8_g128"),
    "decode_m4_n32_k256_w2_s2_qin": MX.but(shape=(3, 100, 1200), a="fp16", a_quant="mxfp8_e5m2"),
    "decode_m2_n16_k128_w4_s3_qin": W4A8.but(shape=(2, 50, 900), block=(32, 1), a="fp16", a_quant="fp8_g128"),
    "decode_m32_n32_k64_w8_s2": W8A8.but(shape=(43, 100, 1200)),
}


@on_pairs(FORMATS)
def test_mode(route, case):
    check(route, case)


@on_pairs(FORMATS)
def test_each_weight_keeps_its_value(route, case):
    check(route, case.but(values="one_hot"))


@on_pairs((route, case) for route, case in FORMATS if case.element != "e5m2")
def test_nan_reaches_its_outputs_and_no_others(route, case):
    check(route, case.but(values="special"))


@on_pairs((route, case) for config, case in SCHEDULES.items() for route in routes_of(config))
def test_schedule(route, case):
    check(route, case)


@on(
    [
        CPU,
        *DECODE,
        *MULTISTAGE,
        *HOPPER,
        *routes_of("hopper_m64_n64_k128_w4_s3"),
        *routes_of("hopper_m64_n64_k128_w4_s3_wide"),
    ]
)
def test_a_huge_block_that_meets_zero_weights_spoils_no_neighbour(route):
    generator = torch.Generator().manual_seed(3)
    x, weight = torch.randn(40, 512, generator=generator), torch.randn(72, 512, generator=generator)
    is_huge = torch.arange(512) // 32 % 2 == 1
    x[:, is_huge] *= 2**20
    weight[:, is_huge] = 0
    w = ck.quantize(weight.to(route.device), "mxfp8")
    x = x.bfloat16().to(route.device)
    out = route.gemm(x, w.T, a_quant="mxfp8")
    a = values_of(ck.quantize(x, "mxfp8"))
    reference.assert_product(to_float64(out), a, values_of(w).T, 0.0, a_dtype="e4m3", out_dtype="bf16")


@on([CPU, *DECODE, *MULTISTAGE, *HOPPER])
@pytest.mark.parametrize("case", [W4A8, W8A8, ROW_COL], ids=str)
def test_sums_of_one_sign_keep_their_precision(route, case):
    # The FP8 instruction truncates, and here nothing makes its errors cancel.
    generator = torch.Generator().manual_seed(5)
    x, weight = (torch.randn(rows, 2048, generator=generator).abs().to(route.device) for rows in (16, 128))
    a = ck.quantize(x, ck.Scheme("e4m3", case.a_block, torch.float32))
    w = ck.quantize(weight, ck.Scheme(case.element, case.block[::-1], torch.float32))
    out = route.gemm(a, w.T, out_dtype=torch.float32)
    reference.assert_product(to_float64(out), values_of(a), values_of(w).T, 0.0, a_dtype="e4m3", out_dtype="fp32")


@on([CPU, *DECODE, *MULTISTAGE, *HOPPER])
@pytest.mark.parametrize(
    ("token_exponent", "row_exponent"), [(0, 0), (-138, 100), (100, -144), (123, -126), (-90, -20)]
)
def test_scales_at_the_ends_of_fp32(route, token_exponent, row_exponent):
    generator = torch.Generator().manual_seed(7)

    def scales(rows, exponent):
        mantissas = 1 + torch.rand(rows, 2, generator=generator, dtype=torch.float64)
        return (mantissas * 2.0**exponent).float().to(route.device)

    codes = torch.randn(24, 256, generator=generator).to(torch.float8_e4m3fn).to(route.device)
    a = ck.QuantTensor(codes, scales(24, token_exponent), element="e4m3", block=(1, 128))
    nibbles = torch.randint(256, (72, 128), generator=generator, dtype=torch.uint8).to(route.device)
    w = ck.QuantTensor(nibbles, scales(72, row_exponent), element="int4", block=(1, 128), shape=(72, 256))
    out = route.gemm(a, w.T, out_dtype=torch.float32)
    reference.assert_product(to_float64(out), values_of(a), values_of(w).T, 0.0, a_dtype="e4m3", out_dtype="fp32")


@on(PLANNED)
def test_block_fp8_with_scales_that_differ_by_row_is_right_in_the_last_rows(route):
    check(route, W8A8.but(shape=(1088, 128, 256)))


@on(PLANNED)
@pytest.mark.parametrize("dtypes", [(torch.float8_e4m3fn, torch.float8_e5m2), (torch.float8_e5m2, torch.float8_e4m3fn)])
def test_plain_fp8_tensors_are_operands(route, dtypes):
    generator = torch.Generator().manual_seed(1)
    a = torch.randn(2, 3, 5, 160, generator=generator).to(dtypes[0]).to(route.device)
    w = torch.randn(48, 160, generator=generator).to(dtypes[1]).to(route.device)
    out = ck.linear(a, w)
    assert (out.shape, out.dtype) == ((2, 3, 5, 48), torch.bfloat16)
    operands = (to_float64(out.view(30, 48)), to_float64(a.view(30, 160)), to_float64(w).T, 0.0)
    reference.assert_product(*operands, a_dtype="e4m3", out_dtype="bf16")


@on(PLANNED)
@pytest.mark.parametrize("out_dtype", ["bf16", "fp32"])
def test_quantized_a_times_dense_b(route, out_dtype):
    a = build(W8A8.but(a="int4", shape=(21, 8, 256)), route.device).a
    generator = torch.Generator().manual_seed(2)
    b, bias = (torch.randn(size, generator=generator).bfloat16().to(route.device) for size in ((256, 40), 40))
    out = ck.gemm(a, b, bias=bias, out_dtype={"bf16": None, "fp32": torch.float32}[out_dtype])
    operands = (to_float64(out), values_of(a), to_float64(b), to_float64(bias))
    reference.assert_product(*operands, a_dtype="int4", out_dtype=out_dtype)


@pytest.mark.parametrize("scheme", ["fp8_g128", "fp8_block", "fp8_tensor"])
def test_a_quantized_stack_is_a_batch(scheme):
    operands = build(Case(shape=(30, 40, 256)), torch.device("cpu"))
    a = ck.quantize(operands.a.reshape(2, 15, 256), scheme)
    out = ck.gemm(a, operands.b)
    assert (out.shape, out.dtype) == ((2, 15, 40), torch.bfloat16)
    rows = np.concatenate([values_of(a[0]), values_of(a[1])])
    reference.assert_product(
        to_float64(out.view(30, 40)), rows, operands.weights, 0.0, a_dtype="e4m3", out_dtype="bf16"
    )


def test_a_quant_on_a_quantized_a_is_refused():
    operands = build(W4A8, torch.device("cpu"))
    with pytest.raises(ValueError, match="a_quant is 'mxfp8'; expected None"):
        ck.gemm(operands.a, operands.b, a_quant="mxfp8")
