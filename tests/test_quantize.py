"""quantize and Scheme, against numpy and ml_dtypes."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import ck_bquant as ck
from ck_bquant.tensor_ops import encoding

E8M0 = torch.float8_e8m0fnu
FLOATS = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
}
INTEGERS = {"int4": (-8, 7), "pk_int4": (-8, 7), "int8": (-128, 127)}
INPUT_DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SCALE_DTYPES = [*INPUT_DTYPES, torch.float8_e4m3fn, torch.float8_e5m2, E8M0]


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def per_value(grid, shape, block):
    rows, columns = (np.arange(n) // (n if size == -1 else size) for n, size in zip(shape[-2:], block, strict=True))
    return grid.float().numpy()[..., rows[:, None], columns]


def nearest(scaled, element, zeros=None):
    """The value of the code nearest to each of `scaled`."""
    if element in FLOATS:
        largest = float(ml_dtypes.finfo(FLOATS[element]).max)
        return np.clip(scaled, -largest, largest).astype(FLOATS[element]).astype(np.float64)
    low, high = INTEGERS[element] if zeros is None else (-zeros, 15 - zeros)
    return np.clip(np.rint(scaled), low, high).astype(np.float64)


@st.composite
def schemes(draw):
    element = draw(st.sampled_from([*INTEGERS, *FLOATS]))
    side = st.sampled_from([-1, 1, 2, 3, 8, 32, 1000])
    zero_point = "int4" in element and draw(st.booleans())
    return ck.Scheme(element, (draw(side), draw(side)), draw(st.sampled_from([None, *SCALE_DTYPES])), zero_point)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    scheme=schemes(),
    shape=st.tuples(st.sampled_from([(), (1,), (3,)]), st.integers(1, 40), st.integers(1, 70)),
    dtype=st.sampled_from(INPUT_DTYPES),
    size=st.sampled_from([1e-6, 0.02, 30]),
    transposed=st.booleans(),
    chunk=st.sampled_from([50, 300, 1 << 20]),
)
def test_codes_are_nearest_under_the_stored_scale_and_nothing_clips(scheme, shape, dtype, size, transposed, chunk):
    x = (randn(*shape[0], *shape[1:]) * size).to(dtype)
    x = x.mT if transposed else x
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(encoding, "_CPU_CHUNK", chunk)
        q = ck.quantize(x, scheme)

    assert q.data.is_contiguous() and q.scales.is_contiguous()
    assert q.scales.dtype == (scheme.scale_dtype or dtype)
    scales = per_value(q.scales, x.shape, scheme.block)
    zeros = per_value(q.zeros, x.shape, scheme.block) if scheme.zero_point else None
    scaled = x.float().numpy() / scales
    values = nearest(scaled, scheme.element, zeros)
    np.testing.assert_array_equal(q.dequantize(torch.float64).numpy(), values * scales)
    if scheme.element in FLOATS:
        assert np.abs(scaled).max() <= float(ml_dtypes.finfo(FLOATS[scheme.element]).max) * 1.0001
    else:
        assert np.abs(values - scaled).max() <= 0.5001


@pytest.mark.parametrize("rounding", ["rceil", "floor"])
@pytest.mark.parametrize(("element", "emax"), [("e4m3", 8), ("e5m2", 15), ("e2m1", 2)])
def test_mx_scales(element, emax, rounding):
    largest = np.float32(ml_dtypes.finfo(FLOATS[element]).max)
    edges = [largest, np.nextafter(largest, np.float32("inf")), 1, np.nextafter(np.float32(1), 0), 1e-44, 3e38]
    amax = np.array([*edges, *np.exp(np.random.default_rng(0).uniform(-80, 80, 200))], np.float32)
    x = -torch.from_numpy(amax)[:, None] * torch.linspace(0, 1, 32)
    wide = amax.astype(np.float64)
    exponent = np.ceil(np.log2(wide / largest)) if rounding == "rceil" else np.floor(np.log2(wide)) - emax
    q = ck.quantize(x, ck.Scheme(element, (1, 32), E8M0, scale_rounding=rounding))
    np.testing.assert_array_equal(q.scales.view(torch.uint8)[:, 0], np.clip(exponent + 127, 0, 254))
    assert q.dequantize(torch.float64).isfinite().all()


@pytest.mark.parametrize(("element", "emax", "edge"), [("e4m3", 8, 1.9375), ("e5m2", 15, 1.875), ("e2m1", 2, 1.75)])
def test_even_mx_scales_double_where_the_largest_value_rounds_to_a_power_of_two(element, emax, edge):
    amax = torch.tensor([1, np.nextafter(np.float32(edge), 0), edge, 2])
    q = ck.quantize(amax[:, None], ck.Scheme(element, (1, 32), E8M0, scale_rounding="even"))
    assert (q.scales.float().flatten() * 2**emax).tolist() == [1, 1, 2, 2]


def test_an_mx_block_of_zeros_has_scale_byte_zero():
    q = ck.quantize(torch.zeros(1, 32), "mxfp8")
    assert q.scales.view(torch.uint8).item() == 0 and not q.data.view(torch.uint8).any()


def test_fp8_scales_are_amax_over_448():
    x = randn(64, 100)
    assert torch.equal(ck.quantize(x, "fp8_row").scales, x.abs().amax(1, keepdim=True) / 448)


@pytest.mark.parametrize("element", [*INTEGERS, *FLOATS])
def test_every_finite_bf16_value_under_a_given_scale(element):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16)
    x = x[x.isfinite()][None]
    q = ck.quantize(x, ck.Scheme(element, (-1, -1)), scales=torch.ones(1, 1))
    assert q.scales.dtype == torch.float32
    np.testing.assert_array_equal(q.dequantize().numpy(), nearest(x.float().numpy(), element))


@pytest.mark.parametrize("sign", [1, -1])
def test_symmetric_int4_uses_all_sixteen_codes(sign):
    x = sign * torch.arange(-8.0, 8.0)[None]
    assert torch.equal(ck.quantize(x, "int4_g32").dequantize(), x)


@pytest.mark.parametrize("dtype", INPUT_DTYPES)
@pytest.mark.parametrize("name", ck.SCHEMES)
def test_extreme_ranges_stay_finite_and_zeros_stay_zero(name, dtype):
    info = torch.finfo(dtype)
    for size in (0, 1, 1e-7, info.smallest_normal * info.eps, info.max):
        x = torch.zeros(2, 200, dtype=dtype)
        x[0, 3], x[0, 4] = size, -size
        q = ck.quantize(x, name)
        values = q.dequantize(torch.float64)
        assert values.isfinite().all() and not values[x == 0].any()
        if size > 1e-30:  # e8m0 ends at 2^-127
            step = (size / 3) * 2  # of four codes that span the range, one of which is 0
            rtol, atol = (0, 0.51 * step) if q.element == "int2" and q.zeros is not None else (0.2, 0)
            torch.testing.assert_close(values, x.double(), rtol=rtol, atol=atol)
        assert (q.scales.double() != 0).all()


@pytest.mark.parametrize("scale_dtype", [torch.float16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_narrow_scale_dtype_saturates(scale_dtype):
    q = ck.quantize(torch.tensor([[1e30], [1e-30]]), ck.Scheme("int8", (1, 1), scale_dtype))
    assert q.dequantize()[0, 0] == 127 * torch.finfo(scale_dtype).max and q.scales.float()[1, 0] > 0


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("name", ck.SCHEMES)
def test_nan_and_infinity_never_come_out_finite(name, bad, static):
    x = randn(130, 130)
    q = ck.quantize(x, name)
    scales = (q.scales if q.outer_scales is None else q.outer_scales) if static else None
    x[0, 5] = bad
    values = ck.quantize(x, name, scales=scales).dequantize()
    assert values[0, 5].isnan()
    assert name == "fp8_tensor" or values[128:].isfinite().all()
    assert scales is None or scales.float().isfinite().all()


def test_a_given_scale_of_zero_gives_zeros():
    assert not ck.quantize(torch.tensor([[0.0, 3.0]]), "fp8_row", scales=torch.zeros(1, 1)).dequantize().any()


@pytest.mark.parametrize("shape", [(0, 64), (5, 0), (0, 4, 4)])
@pytest.mark.parametrize("name", ["int4_g32_zp", "fp8_tensor", "mxfp4"])
def test_empty(name, shape):
    assert ck.quantize(torch.empty(shape), name).dequantize().shape == shape


def test_the_input_is_neither_changed_nor_tracked():
    x = randn(4, 4).requires_grad_()
    q = ck.quantize(x, ck.Scheme("int4", (1, 1), zero_point=True))
    assert torch.equal(x, randn(4, 4)) and not q.scales.requires_grad


@pytest.mark.gpu
@pytest.mark.parametrize("name", ck.SCHEMES)
def test_the_gpu_gives_the_same_values_with_no_host_sync(name):
    x = randn(2, 130, 333).bfloat16()
    x[0, 0, :40], x[1, -1, -1] = 0, math.inf
    on_gpu = x.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        q = ck.quantize(on_gpu, name)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(q.to("cpu").dequantize(), ck.quantize(x, name).dequantize(), equal_nan=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ck.quantize(randn(4, 4), "int3"), ValueError, "scheme is 'int3'.*int4_g32"),
        (lambda: ck.quantize(randn(4, 4), None), TypeError, "scheme is a NoneType"),
        (lambda: ck.quantize(randn(4), "mxfp8"), ValueError, r"x has shape \(4,\)"),
        (lambda: ck.quantize(randn(4, 4).int(), "mxfp8"), TypeError, "x's dtype is torch.int32"),
        (lambda: ck.quantize(randn(4, 4), "fp8_row", scales=randn(4)), ValueError, r"scales has shape.*\(4, 1\)"),
        (lambda: ck.Scheme("int7", (1, 32)), ValueError, "element is 'int7'"),
        (lambda: ck.Scheme("int4", (1, 0)), ValueError, "block is"),
        (lambda: ck.Scheme("int4", (1, 32), torch.int8), TypeError, "scale_dtype is torch.int8"),
        (lambda: ck.Scheme("e4m3", (1, 32), zero_point=True), ValueError, "zero_point"),
        (lambda: ck.Scheme("e4m3", (1, 32), scale_rounding="floor"), ValueError, "scale_rounding is 'floor'"),
        (lambda: ck.Scheme("int8", (1, 32), E8M0, scale_rounding="even"), ValueError, "'even' for int8"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
