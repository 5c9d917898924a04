"""Every token and every output is accurate whatever its neighbours hold, and a row's bits depend on no other row."""

from dataclasses import replace

import pytest
import torch
from cases import HARD_VALUES, Case, Operands, build, check, values_of
from placement import as_integers
from routes import AMD, CPU, Route, on, on_pairs, routes_of

import ck_bquant as ck

W4A16 = Case(layout="RSC", shape=(21, 136, 416), bias="bf16")
FP8 = Case("e4m3", block=(128, 128), scale="fp32", a_quant="fp8_g128", shape=(70, 256, 384))
W4A8 = W4A16.but(a_quant="fp8_g128", shape=(70, 136, 384))
MX = Case("e4m3", block=(32, 1), scale="e8m0", a_quant="mxfp8", shape=(70, 136, 416))
ON_EACH_ROUTE = [
    ("portable", W4A16),
    ("portable", MX),
    ("decode", W4A16.but(a="fp16", zeros=True)),
    ("decode_m4_n32_k128_w4_s2", FP8.with_m(7)),
    ("decode_m4_n32_k128_w4_s2_qin", W4A8.with_m(7)),
    ("decode_m8_n32_k128_w4_s2_wide", MX.with_m(11)),
    ("multistage_m64_n64_k64_w4_s3_split2", W4A16),
    ("multistage_m32_n64_k128_w4_wk2_s3", W4A8.but(groups=(9, 0, 12))),
    ("hopper_m32_n64_k128_w4_s3_split2", W4A16),
    ("hopper_m128_n128_k64_w8_s3", W4A16.with_m(150)),
    ("hopper_m64_n64_k128_w4_s3", W4A16.but(groups=(9, 0, 12))),
    ("hopper_m64_n64_k128_w4_s3", W4A8),
    ("hopper_m64_n64_k128_w4_s3", W4A8.but(a="fp16", zeros=True)),
    ("hopper_m64_n64_k128_w4_s3", W4A8.but(block=(-1, 1), a_quant="fp8_row", out="fp32")),
    ("hopper_m64_n128_k128_w8_s3", FP8.but(a_quant="fp8_row")),
    ("hopper_m64_n64_k128_w4_s3_swap", FP8),
    ("hopper_m64_n64_k128_w4_s3_wide", MX),
    ("hopper_m64_n64_k128_w4_s3_swap_shift", MX),
]
PAIRS = [
    *((route, case) for config, case in ON_EACH_ROUTE for route in routes_of(config)),
    *((route, case) for route in (CPU, *AMD) for case in (W4A16, MX)),
    # What the planner picks where each route is the fastest.
    *((Route("gpu"), case.but(shape=(m, 2048, 2048))) for case in (W4A16, FP8, W4A8, MX) for m in (3, 100, 1500)),
]
NEIGHBOURS = {
    "loud": lambda rows: rows * 2**12,
    "silent": torch.zeros_like,
    "spiky": lambda rows: rows * 2.0 ** (torch.arange(rows.shape[-1], device=rows.device) // 32 % 3 * 10 - 10),
    "nan": lambda rows: rows.index_fill(-1, torch.tensor([5], device=rows.device), torch.nan),
    "infinite": lambda rows: torch.full_like(rows, torch.inf),
}


@pytest.mark.parametrize("values", HARD_VALUES)
@on_pairs(PAIRS)
def test_each_row_and_column_is_accurate(route, case, values):
    check(route, case.but(values=values))


@on([route for config in ("hopper_m64_n64_k128_w4_s3", "decode", "portable") for route in routes_of(config)])
@pytest.mark.parametrize("outlier", [2**8, 2**10, 2**12])
def test_an_outlier_that_meets_the_smallest_weight_spares_the_rest_of_its_sum(route, outlier):
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(40, 128, generator=generator), torch.randint(-7, 8, (64, 128), generator=generator).float()
    x[:, 0], weight[:, 0], weight[:, 1] = outlier, 1, 7
    a, w = ck.quantize(x.to(route.device), "fp8_g128"), ck.quantize(weight.to(route.device), "int4_g128")
    Operands(a, None, None, values_of(w).T).assert_product(route.gemm(a, w.T, out_dtype=torch.float32))


@pytest.mark.parametrize("values", ["random", "dead"])
@on_pairs(PAIRS)
def test_a_rows_bits_ignore_the_other_rows(route, case, values):
    operands = build(case.but(values=values), route.device)
    first, generator = operands.run(route), torch.Generator().manual_seed(0)
    for name, change in NEIGHBOURS.items():
        is_kept = (torch.randperm(len(first), generator=generator) % 2 == 0).to(route.device)
        a = torch.where(is_kept[:, None], operands.a, change(operands.a).to(operands.a.dtype))
        again = replace(operands, a=a).run(route)
        assert torch.equal(as_integers(again[is_kept]), as_integers(first[is_kept])), f"beside {name} rows"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("a_quant", [None, "fp8_g128", "mxfp8"])
@pytest.mark.parametrize("tokens", [2, 40, 700])
def test_a_tokens_bits_ignore_the_other_tokens_and_their_experts(device, a_quant, tokens):
    torch.manual_seed(0)
    scheme = {None: "int4_g128", "fp8_g128": "fp8_block", "mxfp8": "mxfp8"}[a_quant]
    stacks = [ck.quantize(torch.randn(8, n, 256, device=device) / 16, scheme).preshuffle() for n in (512, 256)]
    x, weights = torch.randn(tokens, 256, device=device).bfloat16(), torch.rand(tokens, 2, device=device)
    ids = torch.randint(8, (tokens, 2), device=device)
    first = ck.moe(x, *stacks, ids, weights, a_quant=a_quant)
    for name, change in NEIGHBOURS.items():
        x[1::2], ids[1::2] = change(torch.randn_like(x[1::2])), torch.randint_like(ids[1::2], -1, 3)
        assert torch.equal(ck.moe(x, *stacks, ids, weights, a_quant=a_quant)[::2], first[::2]), f"beside {name} tokens"
