"""Tails, empty inputs, views, and offsets beyond 32 bits."""

import pytest
import torch
from cases import Case, build, check, uniform
from placement import GUARD_BYTES, Placed, untouched_bytes
from routes import GPU_PIPELINES, PLANNED, ROUTES, Route, on, on_pairs

import ck_bquant as ck

E4M3_ONE = 0x38
MXFP4 = Case("e2m1", "RSR", (32, 1), "e8m0")
FP8_BLOCK = Case("e4m3", block=(128, 128), scale="fp32")
SMALL = Case(shape=(6, 40, 160), bias="bf16")

NATIVE = [route for route in PLANNED if not route.is_model]
TAILS = [
    *((route, MXFP4.but(shape=(m, 2880, 2880))) for m in (1, 33, 257) for route in NATIVE),
    *((route, FP8_BLOCK.but(shape=(m, 32, 4096))) for m in (255, 256) for route in PLANNED),
    *((route, FP8_BLOCK.but(shape=(256, 46, 512))) for route in PLANNED),
    *((route, FP8_BLOCK.but(shape=(1088, 1088, 256))) for route in PLANNED),
]


def ones(*shape, device):
    return torch.ones(shape, dtype=torch.bfloat16, device=device)


@on_pairs(TAILS)
def test_tail(route, case):
    check(route, case)


@on([route for route in ROUTES if route.pipeline not in ("decode", "multistage")])
def test_a_tail_of_k_is_counted_once(route):
    b = uniform("e4m3", E4M3_ONE, torch.ones(2, 1), shape=(133, 128), block=(128, 128), device=route.device)
    assert (route.gemm(ones(128, 133, device=route.device), b) == 133).all()


def test_a_short_last_block_has_its_own_scale(route):
    b = uniform("e4m3", E4M3_ONE, torch.tensor([[1.0, 2.0]]), shape=(128, 192), block=(128, 128), device=route.device)
    out = ck.linear(torch.eye(128, dtype=torch.bfloat16, device=route.device), b.T, config=route.config)
    assert (out[:, :128] == 1).all()
    assert (out[:, 128:] == 2).all()


@pytest.mark.parametrize("batch", [(0,), (2, 0), (0, 3)])
def test_no_rows(route, batch):
    out = route.gemm(ones(*batch, 160, device=route.device), build(SMALL, route.device).b)
    assert (out.shape, out.dtype) == ((*batch, 40), torch.bfloat16)


def test_no_columns(route):
    operands = build(SMALL.but(shape=(3, 0, 160)), route.device)
    assert route.gemm(operands.a, operands.b, bias=operands.bias).shape == (3, 0)


@pytest.mark.parametrize("bias", [None, "fp32"])
def test_an_empty_sum_is_the_bias(route, bias):
    operands = build(SMALL.but(shape=(3, 40, 0), bias=bias), route.device)
    out = torch.full((3, 40), torch.nan, device=route.device)
    operands.assert_product(route.gemm(operands.a, operands.b, bias=operands.bias, out=out))


A_VIEWS = {
    "every other row": lambda a: a[::2],
    "every other column": lambda a: a.repeat_interleave(2, 1)[:, ::2],
    "transposed": lambda a: a.T.contiguous().T,
    "expanded rows": lambda a: a[:1].expand(5, -1),
    "expanded columns": lambda a: a[:, :1].expand(a.shape),
    "overlapping rows": lambda a: a.contiguous().as_strided(a.shape, (8, 1)),
    "storage offset 1": lambda a: a.new_empty(a.numel() + 1)[1:].view(a.shape).copy_(a),
    "a vector": lambda a: a[1],
    "a batch": lambda a: a.unflatten(0, (2, 3)),
    "a permuted batch": lambda a: a.unflatten(0, (2, 3)).transpose(0, 1),
}


@pytest.mark.parametrize("view", A_VIEWS)
def test_view_of_a(route, view):
    operands = build(SMALL, route.device)
    operands.a = A_VIEWS[view](operands.a)
    operands.assert_product(route.gemm(operands.a, operands.b, bias=operands.bias))


@pytest.mark.parametrize("storage", ["tight", "odd", "spread"])
@pytest.mark.parametrize("order", "RC")
def test_view_of_out(route, order, storage):
    check(route, SMALL.but(out_order=order, others=storage))


def test_out_whose_batch_axes_do_not_flatten(route):
    operands = build(SMALL, route.device)
    operands.a = operands.a.unflatten(0, (2, 3))
    out = Placed((6, 40), torch.bfloat16, "R", "padded", route.device, guard_bytes=GUARD_BYTES)
    route.gemm(operands.a, operands.b, bias=operands.bias, out=out.matrix.unflatten(0, (3, 2)).transpose(0, 1))
    operands.assert_product(out.take().unflatten(0, (3, 2)).transpose(0, 1))


def test_expanded_scales_and_bias(route):
    operands = build(SMALL, route.device)
    scales, bias = operands.b.scales[:1, :1].expand(2, 40), operands.bias[:1].expand(40)

    def product(scales, bias):
        b = ck.QuantTensor(operands.b.data, scales, element="int4", block=(128, 1), shape=(160, 40))
        return route.gemm(operands.a, b, bias=bias)

    assert torch.equal(product(scales, bias), product(scales.contiguous(), bias.contiguous()))


def test_a_plan_is_not_reused_for_another_alignment(route):
    operands = build(SMALL, route.device)
    for offset in (0, 1, 8):
        operands.a = operands.a.new_empty(6 * 160 + offset)[offset:].view(6, 160).copy_(operands.a)
        out = operands.a.new_empty(6 * 40 + offset)[offset:].view(6, 40)
        operands.assert_product(route.gemm(operands.a, operands.b, bias=operands.bias, out=out))


def with_far_rows(matrix):
    """A copy whose last row starts more than 2^31 elements after its first."""
    pitch = 2**31 // (len(matrix) - 1) // 16 * 16 + 16
    memory = untouched_bytes(((len(matrix) - 1) * pitch + matrix.shape[1]) * matrix.itemsize)
    return memory.view(matrix.dtype).as_strided(matrix.shape, (pitch, 1)).copy_(matrix)


@on([route for route in ROUTES if route.machine != "gpu"])
@pytest.mark.parametrize("far", ["a", "b", "scales", "out"])
def test_offsets_beyond_32_bits(route, far):
    operands = build(SMALL, route.device)
    parts = {"a": operands.a, "b": operands.b.data.T, "scales": operands.b.scales, "out": ones(6, 40, device="cpu")}
    parts[far] = with_far_rows(parts[far])
    b = ck.QuantTensor(parts["b"].T, parts["scales"], element="int4", block=(128, 1), shape=(160, 40))
    operands.assert_product(route.gemm(parts["a"], b, bias=operands.bias, out=parts["out"]))


@pytest.fixture
def frees_gpu_memory():
    """Parallel workers share the GPU, so none may keep gigabytes cached."""
    yield
    torch.cuda.empty_cache()


@on([Route("gpu"), Route("gpu", "portable")])
@pytest.mark.usefixtures("frees_gpu_memory")
@pytest.mark.parametrize(("n", "k"), [(4096, 128), (128, 4096)], ids=["out", "a"])
def test_more_than_2_to_the_31_activations(route, n, k):
    operands = build(Case(shape=(3, n, k)), route.device)
    rows = [0, 262144, 524288]
    a = operands.a.new_zeros(524289, k)
    a[rows] = operands.a
    out = route.gemm(a, operands.b, out=a.new_full((524289, n), torch.nan))
    operands.assert_product(out[rows])
    out[rows] = 0
    assert not out.any()


@on(GPU_PIPELINES)
@pytest.mark.usefixtures("frees_gpu_memory")
def test_more_than_2_to_the_31_weights(route):
    operands = build(Case("e4m3", scale="fp32", shape=(2, 3, 4096)), route.device)
    columns = [0, 262144, 524288]
    data, scales = operands.b.data.new_zeros(524289, 4096).T, operands.b.scales.new_ones(32, 524289)
    data[:, columns], scales[:, columns] = operands.b.data, operands.b.scales
    out = route.gemm(operands.a, ck.QuantTensor(data, scales, element="e4m3", block=(128, 1)))
    operands.assert_product(out[:, columns])
    out[:, columns] = 0
    assert not out.any()
