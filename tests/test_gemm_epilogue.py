"""`activation` and `out_quant`, fused into a kernel or run after it."""

from dataclasses import replace

import pytest
import torch
from cases import Case, build, check
from routes import CPU, DECODE, HOPPER, MULTISTAGE, PLANNED, PORTABLE, on, on_pairs, routes_of

import ck_bquant as ck

INT4 = Case(layout="RSR", shape=(21, 192, 264), bias="bf16")
W8A8 = Case("e4m3", "RCR", (128, 128), "fp32", "e4m3", (70, 512, 272))
PLAIN = [INT4.but(activation=name) for name in ("relu", "silu", "gelu", "gelu_tanh", "geglu", "geglu_tanh")]
GATED = [
    INT4.but(activation="swiglu", shape=(70, 448, 264)),
    INT4.but(activation="swiglu", layout="RCC", block=(32, 3), zeros=True, a="fp16", out_order="C"),
    INT4.but(activation="swiglu", shape=(5, 150, 264)),  # the second half starts unevenly, so it runs apart
    INT4.but(activation="clamped_swiglu", element="e2m1", block=(32, 1), scale="e8m0", shape=(67, 208, 264)),
    INT4.but(activation="clamped_swiglu", shape=(3, 74, 264), out="fp32", others="odd"),
    W8A8.but(activation="swiglu"),
]
CASES = [
    *((route, case) for case in GATED for route in (CPU, *PORTABLE, *DECODE, *MULTISTAGE, *HOPPER)),
    *((route, case) for case in PLAIN for route in (CPU, *DECODE)),
    *((route, GATED[0].but(layout="CRR")) for route in (*PORTABLE, *HOPPER)),
    *((route, GATED[0]) for route in routes_of("hopper_m32_n128_k128_w4_s3_split3")),
    *((route, GATED[3]) for route in routes_of("hopper_m64_n128_k128_w8_s3")),
]

QUANTIZING = [
    ("hopper_m64_n128_k128_w8_s3", INT4.but(shape=(150, 272, 264)), "mxfp8"),
    ("hopper_m48_n128_k128_w8_s3", INT4.but(shape=(50, 304, 264), a="fp16", activation="gelu"), "fp8_g128"),
    ("hopper_m128_n256_k128_w8_s3", W8A8.but(shape=(140, 768, 272), activation="swiglu"), "fp8_g128"),
    ("hopper_m16_n128_k128_w4_s3", GATED[0], "mxfp8_e5m2"),
    ("hopper_m64_n128_k128_w8_s3", GATED[3].but(shape=(67, 224, 264)), ck.Scheme("e4m3", (1, 64), torch.float32)),
    ("hopper_m32_n128_k128_w4_s3", GATED[0].but(groups=(5, 0, 41, 9)), "mxfp8"),
]


@on_pairs(CASES)
def test_activation(route, case):
    check(route, case)


@on_pairs((route, case) for route, case in CASES if case.activation in ("relu", "clamped_swiglu"))
def test_nan_passes_through_a_clamp(route, case):
    check(route, case.but(values="special"))


def assert_same_bytes(actual, expected):
    assert (actual.element, actual.block, actual.shape) == (expected.element, expected.block, expected.shape)
    assert torch.equal(actual.data.view(torch.uint8), expected.data.view(torch.uint8))
    assert torch.equal(actual.scales.view(torch.uint8), expected.scales.view(torch.uint8))


@pytest.mark.parametrize(
    ("route", "case", "scheme"),
    [route.param(case, scheme) for config, case, scheme in QUANTIZING for route in routes_of(config)],
    indirect=["route"],
)
@pytest.mark.parametrize("values", ["random", "special"])
def test_fused_out_quant_gives_the_bytes_of_the_two_steps(route, case, scheme, values):
    operands = build(case.but(values=values), route.device)
    dense = operands.run(route)
    operands.assert_product(dense)
    fused = operands.run(replace(route, config=f"{route.config}_qout"), out_quant=scheme)
    assert_same_bytes(fused, ck.quantize(dense, scheme))


@on(PLANNED)
@pytest.mark.parametrize("scheme", ["mxfp8", "fp8_row", "int4_g32"])
def test_out_quant_keeps_a_batch_axis(route, scheme):
    operands = build(GATED[0], route.device)
    operands.a = operands.a.unflatten(0, (2, 35))
    result, dense = operands.run(route, out_quant=scheme), operands.run(route)
    assert result.shape == (2, 35, 224)
    expected = ck.quantize(dense, scheme).dequantize()
    assert (result.dequantize() - expected).norm() < 0.03 * expected.norm()


def test_gradient_flows_through_an_activation():
    operands = build(GATED[0].but(a="fp32", bias=None), torch.device("cpu"))
    x, exact = operands.a.clone().requires_grad_(), operands.a.double().requires_grad_()
    ck.gemm(x, operands.b, activation="swiglu").sum().backward()
    gate, up = (exact @ torch.from_numpy(operands.weights)).chunk(2, -1)
    (gate * gate.sigmoid() * up).sum().backward()
    assert (x.grad - exact.grad).norm() < 1e-3 * exact.grad.norm()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "tanh"}, "activation is 'tanh'; expected one of relu"),
        ({"activation": "swiglu"}, "N is 33; expected an even number"),
        ({"out_quant": "fp7"}, "out_quant is 'fp7'"),
        ({"a_quant": "fp7"}, "a_quant is 'fp7'"),
        ({"out_quant": "mxfp8", "out": torch.empty(2, 33)}, "out was given with out_quant"),
    ],
)
def test_bad_option(options, message):
    operands = build(Case(shape=(2, 33, 64)), torch.device("cpu"))
    with pytest.raises(ValueError, match=message):
        ck.gemm(operands.a, operands.b, **options)
