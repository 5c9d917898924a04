"""fp32 A on the tuned pipelines, as two terms of bf16."""

import torch
from cases import HARD_VALUES, Case, build, check
from routes import DECODE, HOPPER, on, on_pairs, routes_of

BASE = Case(layout="RSC", a="fp32", shape=(7, 152, 392))
CASES = [
    *(BASE.but(values=values) for values in HARD_VALUES),
    Case("e5m2", "CCR", (128, 128), "fp32", "fp32", values="special", bias="bf16", others="odd", shape=(5, 77, 300)),
    BASE.but(groups=(3, 0, 9), shape=(15, 192, 264), activation="swiglu", bias="fp32", outer="n"),
]


@on_pairs([(route, case) for route in (*DECODE, *HOPPER) for case in CASES])
def test_product(route, case):
    check(route, case)


@on(routes_of("hopper_m128_n64_k128_w4_s3"))
def test_a_wide_tile_rounds_no_weight(route):
    check(route, BASE.but(shape=(70, 72, 256), block=(32, 1)))


@on(DECODE)
def test_an_infinite_value_stays_one(route):
    operands = build(BASE, route.device)
    operands.a[2, 5] = torch.inf
    operands.assert_product(operands.run(route))
