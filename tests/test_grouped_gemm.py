"""grouped_gemm, on every pipeline."""

import numpy as np
import pytest
import torch
from cases import Case, build, check
from placement import GUARD_BYTES, Placed
from routes import CPU, DECODE, HOPPER, MULTISTAGE, PLANNED, PORTABLE, ROUTES, on, on_pairs, routes_of

import ck_bquant as ck

RAGGED = (3, 0, 70, 1, 0, 18)
INT4 = Case(layout="RSR", shape=(99, 136, 264), groups=RAGGED, bias="bf16")
W8A8 = Case("e4m3", "RCR", (128, 128), "fp32", "e4m3", (92, 256, 272), groups=RAGGED)
ALONG_K = [
    INT4,
    INT4.but(element="pk_int4", layout="CCC", block=(32, 4), zeros=True, a="fp16", out_order="C", others="odd"),
    INT4.but(activation="swiglu", shape=(92, 192, 264)),
    INT4.but(element="e2m1", block=(32, 1), scale="e8m0", activation="clamped_swiglu", shape=(95, 144, 288)),
    INT4.but(a_quant="fp8_g128", bias=None),
    W8A8.but(shape=(300, 128, 272), groups=(100, 156, 40), a_block=(128, 128)),  # groups start inside blocks of A
    W8A8,
]
ACROSS_K = [INT4.but(layout="RRR", shape=(92, 141, 133)), W8A8.but(layout="CRC", shape=(120, 130, 200), bias="fp32")]
BOTH_WIDTHS = (20, 81, 96, 145, 161, 190)
NARROWING = [
    ("hopper_m160_n256_k64_w8_s3", INT4.but(activation="swiglu")),
    ("hopper_m96_n256_k128_w8_s3", W8A8),
    ("hopper_m192_n128_k128_w8_s3", INT4.but(a="fp16")),
]
CASES = [
    *((route, case) for case in ALONG_K for route in (CPU, *DECODE, *HOPPER, MULTISTAGE[1])),
    *((MULTISTAGE[0], case) for case in ALONG_K[::3]),
    *((route, case) for case in ACROSS_K for route in (CPU, *HOPPER)),
    *(
        (route, case)
        for case in (*ALONG_K[:3], ACROSS_K[0], INT4.but(block=(7, 3), layout="RCR"))
        for route in PORTABLE
    ),
    *((route, INT4) for route in routes_of("hopper_m64_n64_k64_w4_s3")),
    *(
        (route, case.but(shape=(700, 256, 272), groups=BOTH_WIDTHS))
        for config, case in NARROWING
        for route in routes_of(config)
    ),
    *((route, W8A8) for route in routes_of("hopper_m48_n128_k128_w8_s3")),
]


@on_pairs(CASES)
def test_format(route, case):
    check(route, case)


@on_pairs((route, case) for route, case in CASES if case.element == "e4m3" or case == INT4)
def test_nan_stays_in_its_group(route, case):
    check(route, case.but(values="special"))


@pytest.mark.parametrize(
    ("groups", "m"),
    [
        ((0, 5, 0, 0, 3, 0), 8),
        ((0, 0, 0), 6),
        ((0, 0, 0), 0),
        ((40,), 40),
        ((0,) * 127 + (2,), 3),
        ((0,) * 128 + (2,), 2),
    ],
    ids=["empty_groups", "all_empty", "no_rows", "one_group", "last_of_128", "last_of_129"],
)
def test_group_sizes(route, groups, m):
    check(route, INT4.but(shape=(m, 32, 256), groups=groups))


@on(ROUTES)
def test_more_than_a_thousand_groups(route):
    sizes = np.random.default_rng(0).poisson(0.06, 1030)
    sizes[-1] = 2
    check(route, INT4.but(shape=(int(sizes.sum()) + 1, 16, 256), groups=tuple(sizes.tolist())))


@on(ROUTES)
@pytest.mark.parametrize("offsets", [[50, 10, 2**31 - 1], [-7, -(2**31), 5], [1000, 1000, 3]])
def test_bad_offsets_stay_inside_the_buffers(route, offsets):
    operands = build(INT4.but(shape=(20, 32, 256), groups=(5, 5, 5)), route.device)
    operands.offsets = torch.tensor(offsets, dtype=torch.int32, device=route.device)
    out = Placed((20, 32), torch.bfloat16, "R", "padded", route.device, guard_bytes=GUARD_BYTES)
    operands.run(route, out=out.matrix)
    assert out.take().shape == (20, 32)  # take() checks the guard bytes


@on(PLANNED)
def test_groups_share_a_bias(route):
    operands = build(INT4, route.device)
    operands.bias = operands.bias[2]
    operands.assert_product(operands.run(route))


def test_k_of_zero_gives_each_group_its_bias():
    check(CPU, INT4.but(shape=(99, 8, 0), layout="RCR"))


def test_gradients():
    operands = build(INT4.but(a="fp32", bias="fp32"), torch.device("cpu"))
    operands.a, operands.bias = operands.a.clone().requires_grad_(), operands.bias.clone().requires_grad_()
    grad = torch.randn(99, 136, generator=torch.Generator().manual_seed(0))
    grad[sum(RAGGED) :] = torch.nan
    operands.run(CPU).backward(grad)
    pieces = grad.nan_to_num().double().split([*RAGGED, 99 - sum(RAGGED)])
    weights = [*torch.from_numpy(operands.weights), torch.zeros(264, 136, dtype=torch.float64)]
    expected = torch.cat([piece @ weight.T for piece, weight in zip(pieces, weights, strict=True)])
    assert (operands.a.grad - expected).norm() < 1e-3 * expected.norm()
    torch.testing.assert_close(operands.bias.grad, torch.stack([piece.sum(0) for piece in pieces[:-1]]).float())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda o: (o.a, o.b, o.offsets.long()), TypeError, "offsets's dtype is torch.int64"),
        (lambda o: (o.a, o.b, o.offsets[1:]), ValueError, r"offsets has shape \(5,\); expected \(6,\)"),
        (lambda o: (o.a, o.b, None), TypeError, "offsets is a NoneType"),
        (lambda o: (o.a, o.b[0], o.offsets), ValueError, r"expected a stack \[E, K, N\]"),
        (lambda o: (o.a[None], o.b, o.offsets), ValueError, r"expected \[M, 264\]"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=message):
        ck.grouped_gemm(*change(build(INT4, torch.device("cpu"))))


@pytest.mark.gpu
def test_the_last_expert_of_a_stack_beyond_2_gib():
    codes = torch.zeros(257, 2048, 4096, dtype=torch.uint8, device="cuda")
    codes[-1] = 0x40  # 2.0
    w = ck.QuantTensor(codes, torch.ones(257, 16, 32, device="cuda"), element="e4m3", block=(128, 128))
    offsets = torch.tensor([0] * 256 + [1], dtype=torch.int32, device="cuda")
    x = torch.ones(1, 4096, dtype=torch.bfloat16, device="cuda")
    for config in ("portable", None) if torch.version.hip else ("portable", "decode", None):
        assert (ck.grouped_gemm(x, w.mT, offsets, config=config) == 8192).all()
    assert (ck.grouped_gemm(x, w.mT, offsets, a_quant="fp8_g128") == 8192).all()
