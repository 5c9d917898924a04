"""The ends of each format's range, and results that must be exact."""

import numpy as np
import pytest
import torch
from cases import Case, Operands, build, to_float64, uniform

import ck_bquant as ck

# Pipelines apply scales at one point for few rows, and at another for many.
few_and_many_rows = pytest.mark.parametrize("m", [8, 64])


def e8m0(byte):
    return torch.tensor(byte, dtype=torch.uint8).view(torch.float8_e8m0fnu)


def constant_product(route, x, element, code, scale, *, m, k=256):
    b = uniform(element, code, scale.expand(k // 128, 16), shape=(k, 16), block=(128, 1), device=route.device)
    return to_float64(route.gemm(x.to(route.device).repeat(m, k), b))


@few_and_many_rows
def test_a_sum_that_is_beyond_fp16_until_it_is_scaled(route, m):
    x, seven = torch.tensor(100, dtype=torch.float16), 15
    assert (constant_product(route, x, "int4", seven, torch.tensor(2.0**-10), m=m, k=4096) == 2800).all()


@pytest.mark.parametrize(("x", "scale"), [(2.0**-14, 2.0**12), (2.0**14, 2.0**-30)], ids=["above", "below"])
def test_weights_outside_the_range_of_fp16(route, x, scale):
    out = constant_product(route, torch.tensor(x, dtype=torch.float16), "int4", 15, torch.tensor(scale), m=64)
    assert (out == 256 * x * 7 * scale).all()


@few_and_many_rows
@pytest.mark.parametrize(("x", "byte"), [(2.0**100, 0), (2.0**-100, 254)], ids=["smallest", "largest"])
def test_the_ends_of_e8m0(route, m, x, byte):
    one_and_a_half = 3
    out = constant_product(route, torch.tensor(x, dtype=torch.bfloat16), "e2m1", one_and_a_half, e8m0(byte), m=m)
    assert (out == 256 * x * 1.5 * 2.0 ** (byte - 127)).all()


@pytest.mark.parametrize(
    ("element", "values"),
    [("e4m3", [0, 1, 448, np.nan]), ("e4m3fnuz", [np.nan, 0.5, 224, 240])],
)
def test_the_same_bytes_in_each_flavour(route, element, values):
    b = uniform(element, [0x80, 0x38, 0x7E, 0x7F], torch.ones(1, 1), shape=(32, 4), block=(-1, -1), device=route.device)
    out = route.gemm(torch.eye(1, 32, dtype=torch.bfloat16, device=route.device), b)
    np.testing.assert_array_equal(to_float64(out), [values])


def test_a_lone_weight_among_zeros(route):
    weight = torch.zeros(32, 256, dtype=torch.float16, device=route.device)
    weight[5, 130] = 1
    out = route.gemm(torch.ones_like(weight[:3]), ck.quantize(weight, "fp8_g128").T)
    assert (out[:, 5] == 1).all()
    assert out.count_nonzero() == 3


def test_a_block_of_tiny_weights(route):
    weight = torch.full((32, 256), 1e-7, device=route.device)
    a = torch.full((3, 256), 1000, dtype=torch.float16, device=route.device)
    Operands(a, None, None, to_float64(weight.T)).assert_product(route.gemm(a, ck.quantize(weight, "fp8_g128").T))


def test_weights_beyond_a_static_scale_saturate(route):
    weight = torch.full((32, 256), -1e6, device=route.device)
    b = ck.quantize(weight, "fp8_g128", scales=torch.full((32, 2), 2.0**-8, device=route.device)).T
    assert (route.gemm(torch.ones_like(weight[:3], dtype=torch.float16), b) == -448).all()


@few_and_many_rows
def test_sums_keep_the_precision_of_fp32(route, m):
    a = torch.ones(m, 1024, dtype=torch.bfloat16, device=route.device)
    a[:, 0] = 4096
    one = 9
    b = uniform("int4", one, torch.ones(8, 16), shape=(1024, 16), block=(128, 1), device=route.device)
    assert (route.gemm(a, b, out_dtype=torch.float32) == 4096 + 1023).all()


def test_the_same_call_gives_the_same_bits(route):
    m, n, k, runs = (4, 200, 1024, 3) if route.is_model else (4, 7168, 4096, 100)
    # Repeating an eighth of the weight keeps the float64 reference quick.
    operands = build(Case(shape=(m, n // 8, k)), route.device)
    data, scales = operands.b.data.T.repeat(8, 1).T, operands.b.scales.repeat(1, 8)
    b = ck.QuantTensor(data, scales, element="int4", block=(128, 1), shape=(k, n)).preshuffle()
    first = route.gemm(operands.a, b)
    operands.assert_product(first[:, -(n // 8) :])
    assert all(torch.equal(route.gemm(operands.a, b), first) for _ in range(runs))
