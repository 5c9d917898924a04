"""Int8 activations on the CPU's integer instructions, and the kernel that rounds them."""

import itertools
import math
import random

import pytest
import torch
from cases import DENSE, HARD_VALUES, TORCH_DTYPES, Case, build, check
from placement import as_integers
from reference import OFFSET_BITS
from routes import CPU, Route
from test_cpu_kernels import before_guard_page

import ck_bquant as ck
from ck_bquant.cpu import instruction_sets
from ck_bquant.tensor_ops.encoding import quantize_in_torch

SETS = [name for name in instruction_sets() if name in ("avx512_vnni", "avx512", "avx2")]
pytestmark = pytest.mark.skipif(not SETS, reason="the integer kernels are for x86")
on_each_set = pytest.mark.parametrize("config", SETS)


def random_case(seed):
    rng = random.Random(seed)
    element, a = rng.choice((*OFFSET_BITS, "int4", "int8", "int8")), rng.choice(("int8", "int8", "int8", *DENSE))
    m = round(70 ** rng.random())
    return Case(
        element=element,
        layout=rng.choice("RRC") + rng.choice("SSRCT") + rng.choice("RC"),
        block=(rng.choice((16, 32, 48, 64, 128, 192, 256, -1)), rng.choice((1, 1, 5, 128, -1))),
        scale=rng.choice(tuple(TORCH_DTYPES)),
        a=a,
        shape=(m, 2 * rng.randrange(1, 80), rng.choice((rng.randrange(1, 600), 128, 384))),
        zeros=element in OFFSET_BITS and rng.random() < 0.5,
        outer=rng.choice((None, None, None, "matrix", "n")),
        bias=rng.choice((None, *DENSE)),
        out=rng.choice((None, *DENSE)),
        others=rng.choice(("padded", "tight", "odd", "spread")),
        values=rng.choice(("random", "random", "special", *HARD_VALUES)),
        a_block=(rng.choice((1, 1, -1)), rng.choice((16, 32, 96, 128, 256, -1))),
        a_scale=rng.choice(("fp32", "bf16", "e8m0")),
        a_quant=rng.choice(("int8_row", "int8_g32", "int8_g128")) if a in DENSE else None,
        activation=rng.choice((None,) * 5 + ("swiglu",)),
        groups=(m // 3, 0, m // 2) if rng.random() < 0.2 else None,
    )


def constant(element, code, shape, block, scale=1.0, zero=None):
    grid = [1 if size == -1 else math.ceil(extent / size) for size, extent in zip(block, shape, strict=True)]
    data = torch.full((shape[0], shape[1] // 2) if element == "int4" else shape, code, dtype=torch.uint8)
    zeros = None if zero is None else torch.full(grid, zero, dtype=torch.uint8)
    return ck.QuantTensor(data, torch.full(grid, scale), element=element, block=block, shape=shape, zeros=zeros)


@pytest.mark.parametrize("seed", range(200))
def test_random_problems_are_right_and_the_same_on_every_set(seed):
    case = random_case(seed)
    check(CPU, case)
    operands = build(case, CPU.device)
    assert "int8 dot products" in ck.explain(operands.a, operands.b, operands.offsets, **operands.options).reason
    expected = operands.run(CPU)
    for config in (*SETS, f"{SETS[-1]}_m3_n128_t2"):
        torch.testing.assert_close(operands.run(Route("cpu", config)), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "changes", [{"block": (24, 1)}, {"block": (1, 32)}, {"a_block": (8, 32)}, {"element": "nf4"}, {"outer": "k"}]
)
def test_other_blocks_and_elements(changes):
    check(CPU, Case(a="int8", **changes))


def test_the_portable_set_widens_a():
    operands, route = build(Case(a_quant="int8_g32"), CPU.device), Route("cpu", "portable")
    assert "widened" in ck.explain(operands.a, operands.b, a_quant="int8_g32", config=route.config).reason
    operands.assert_product(operands.run(route))


@on_each_set
@pytest.mark.parametrize("k", [128, 1 << 18])
def test_the_largest_codes_neither_saturate_nor_overflow(config, k):
    weights = (
        ("int8", 0x80, None, -128),
        ("int8", 127, None, 127),
        ("uint8", 255, 0, 255),
        ("uint8", 0, 255, -255),
        ("int4", 0xFF, None, 7),
        ("int4", 0xFF, 0, 15),
    )
    for (element, code, zero, value), a_value in itertools.product(weights, (-128, 127)):
        a, w = constant("int8", a_value % 256, (5, k), (1, -1)), constant(element, code, (2, k), (1, -1), zero=zero)
        out = ck.gemm(a, w.preshuffle().T, out_dtype=torch.float32, config=config)
        # Only the fp32 sum of the tiles rounds, and with -128 it has no need to.
        error = (out.double() / (k * value * a_value) - 1).abs().max()
        assert error <= (0 if k == 128 or a_value == -128 else 1e-4)


@on_each_set
@pytest.mark.parametrize(("a_exponent", "b_exponent"), [(120, -120), (-140, 120), (-75, -65), (0, -130), (81, -81)])
def test_extreme_scales_with_an_ordinary_product(config, a_exponent, b_exponent):
    a = constant("int8", 127, (3, 256), (1, 32), 1.25 * 2.0**a_exponent)
    a.scales[:, ::2] /= 2
    w = constant("int8", 127, (70, 256), (1, 64), 1.5 * 2.0**b_exponent)
    expected = a.dequantize(torch.float64) @ w.dequantize(torch.float64).T
    out = ck.gemm(a, w.T, out_dtype=torch.float32, config=config)
    torch.testing.assert_close(out.double(), expected, rtol=1e-5, atol=0)


@on_each_set
def test_a_row_has_the_same_bits_in_any_batch(config):
    operands = build(Case(layout="RSR", block=(32, 1), zeros=True, shape=(600, 70, 4000)), CPU.device)
    operands.a[-2] = math.nan
    whole = ck.gemm(operands.a, operands.b, a_quant="int8_g32", config=config)
    assert whole.isnan().any(1).nonzero().tolist() == [[598]]
    for m in (*range(1, 14), 257):
        part = ck.gemm(operands.a[-m:], operands.b, a_quant="int8_g32", config=config)
        torch.testing.assert_close(part, whole[-m:], rtol=0, atol=0, equal_nan=True)


@on_each_set
def test_stays_inside_its_buffers(config):
    torch.manual_seed(0)
    for k, scheme in itertools.product((1, 33, 128, 255), ("int4_g32_zp", "int8_row")):
        x, w = torch.randn(3, k), ck.quantize(torch.randn(65, k), scheme)
        a = ck.quantize(before_guard_page(x), "int8_g32").map_parts(before_guard_page)
        out = ck.gemm(a, w.map_parts(before_guard_page).T, out_dtype=torch.float32, config=config)
        torch.testing.assert_close(out, a.dequantize(torch.float32) @ w.dequantize(torch.float32).T, atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(150))
def test_the_quantizer_has_the_bits_of_torch_ops(seed):
    rng, dtypes = random.Random(seed), [TORCH_DTYPES[name] for name in DENSE]
    torch.manual_seed(seed)
    m, k = rng.choice((1, 7, 40)), rng.choice((1, 31, 256, 1100, 2500))
    x = torch.randn(m, k) * 2.0 ** torch.randint(*rng.choice(((-3, 3), (-30, 17), (-150, 127))), (m, 1))
    x = (x * 2).round() / 2 if rng.random() < 0.3 else x  # for ties
    x[rng.randrange(m), :64] = 0
    x[rng.randrange(m), rng.randrange(k)] = rng.choice((1, 127, 1, math.nan, -math.inf))
    x = x.to(rng.choice(dtypes))
    x = x.T.contiguous().T if rng.random() < 0.2 else x
    block = rng.choice(((1, 1), (1, 32), (1, 32), (1, 100), (1, 1030), (1, -1), (-1, -1)))
    scheme, scales = ck.Scheme("int8", block, rng.choice((None, *dtypes))), None
    if rng.random() < 0.4:
        choices = torch.tensor([1, 0.013, -0.5, 0, math.inf], dtype=rng.choice(dtypes))
        scales = choices[torch.randint(5, ck.quantize(x, scheme).scales.shape)]
    actual, expected = ck.quantize(x, scheme, scales=scales), quantize_in_torch(x, scheme, scales)
    assert actual.description == expected.description or 1 in expected.scales.shape
    assert torch.equal(actual.data, expected.data)
    assert torch.equal(as_integers(actual.scales), as_integers(expected.scales))
