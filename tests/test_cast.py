"""cast against ml_dtypes. The CPU runs the scalar form; the wave model and the GPU run the packed one."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch
from quant_routes import NUMPY_TYPES, everywhere, raw, running_on, without_model

import ck_bquant as ck

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, on casting NaN and on overflow

DTYPES = {
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e4m3fnuz": torch.float8_e4m3fnuz,
    "e5m2fnuz": torch.float8_e5m2fnuz,
    "e8m0": torch.float8_e8m0fnu,
}
FP8 = list(DTYPES)[:4]
FLAVOURS = [("e4m3", "e4m3fnuz"), ("e4m3fnuz", "e4m3"), ("e5m2", "e5m2fnuz"), ("e5m2fnuz", "e5m2")]
BYTES = torch.arange(256, dtype=torch.uint8)
HALVES = torch.arange(-(2**15), 2**15, dtype=torch.int32)


def inputs_of(dtype):
    """Every 16-bit value. For fp32, every bf16 and its two neighbours: all boundaries of all formats are bf16."""
    if dtype == torch.float32:
        return torch.cat([(HALVES << 16) + step for step in (-1, 0, 1)]).view(dtype)
    return HALVES.short().view(dtype)


def values_of(element):
    return BYTES.numpy().view(NUMPY_TYPES[element]).astype(np.float64)


def reference(values, element, saturate):
    largest = float(ml_dtypes.finfo(NUMPY_TYPES[element]).max)
    codes = (np.clip(values, -largest, largest) if saturate else values).astype(NUMPY_TYPES[element]).view(np.uint8)
    # Of e5m2's three NaNs, ours is torch's.
    return codes | np.isnan(values) if element == "e5m2" else codes


def check_fp8(machine, dtype, element, saturate):
    x = inputs_of(dtype)
    with running_on(machine) as device:
        result = ck.cast(x.to(device), element, saturate=saturate)
    assert result.dtype == DTYPES[element]
    expected = reference(x.float().numpy(), element, element != "e5m2" if saturate is None else saturate)
    if dtype == torch.float16 and "fnuz" not in element:
        # torch's widening may drop the sign of a NaN.
        expected = expected & 0x7F | (x.view(torch.int16).numpy() < 0) * np.uint8(0x80)
    np.testing.assert_array_equal(raw(result), expected)


@without_model
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("element", FP8)
@pytest.mark.parametrize("saturate", [True, False])
def test_fp8_matches_ml_dtypes(machine, dtype, element, saturate):
    check_fp8(machine, dtype, element, saturate)


@everywhere
@pytest.mark.parametrize(
    ("dtype", "element"),
    [(torch.bfloat16, "e4m3"), (torch.float32, "e5m2"), (torch.float16, "e4m3fnuz"), (torch.float32, "e5m2fnuz")],
    ids=str,
)
def test_only_e5m2_overflows_by_default(machine, dtype, element):
    check_fp8(machine, dtype, element, None)


@without_model
def test_e5m2_is_torchs(machine):
    x = inputs_of(torch.float32)
    with running_on(machine) as device:
        np.testing.assert_array_equal(raw(ck.cast(x.to(device), "e5m2")), raw(x.to(torch.float8_e5m2)))


@without_model
@pytest.mark.parametrize("element", FP8)
def test_float64_rounds_once(machine, element):
    values = np.unique(values_of(element)[np.isfinite(values_of(element))])
    ties = (values[:-1] + values[1:]) / 2
    x = np.concatenate((np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf), [1e300, -1e300, 1e-300]))
    with running_on(machine) as device:
        result = ck.cast(torch.from_numpy(x).to(device), element, saturate=True)
    expected = np.concatenate((values[:-1], values[1:], [values[-1], values[0], 0]))
    np.testing.assert_array_equal(values_of(element)[raw(result)], expected)


@everywhere
@pytest.mark.parametrize("rounding", ["up", "zero"])
def test_e8m0_rounds_the_magnitude(machine, rounding):
    powers = 2.0 ** np.arange(-127, 128)
    near_powers = np.concatenate((np.nextafter(powers, 0), np.nextafter(powers, np.inf), [1e300, 1e-300]))
    wide = torch.cat((inputs_of(torch.float32).double(), torch.from_numpy(near_powers)))
    for x in [wide] if machine == "model" else [wide, *map(inputs_of, (torch.float32, torch.bfloat16, torch.float16))]:
        size = x.double().abs().numpy()
        index = np.searchsorted(powers, size) if rounding == "up" else np.searchsorted(powers, size, "right") - 1
        with running_on(machine) as device:
            result = ck.cast(x.to(device), "e8m0", rounding=None if rounding == "up" else rounding)
        np.testing.assert_array_equal(raw(result), np.where(np.isnan(size), 255, index.clip(0, 254)))


@without_model
@pytest.mark.parametrize("element", DTYPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_back(machine, element, dtype):
    with running_on(machine) as device:
        result = ck.cast(BYTES.to(device).view(DTYPES[element]), dtype).cpu()
    expected = torch.from_numpy(values_of(element)).to(dtype)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert (result.signbit() == expected.signbit())[~expected.isnan()].all()


@without_model
@pytest.mark.parametrize(("source", "target"), FLAVOURS)
def test_flavours_convert_by_value(machine, source, target):
    with running_on(machine) as device:
        result = ck.cast(BYTES.to(device).view(DTYPES[source]), target)
    expected = reference(values_of(source).astype(np.float32), target, target != "e5m2")
    np.testing.assert_array_equal(values_of(target)[raw(result)], values_of(target)[expected])


@without_model
@pytest.mark.parametrize(("source", "target"), FLAVOURS)
@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.float16, torch.float8_e8m0fnu], ids=str)
def test_quant_tensor_changes_flavour(machine, source, target, scale_dtype):
    limits = torch.finfo(scale_dtype)
    scales = torch.tensor([[limits.tiny], [1], [limits.max], [math.nan]]).to(scale_dtype)
    before = torch.from_numpy(values_of(source)) * scales.double()
    with running_on(machine) as device:
        tensor = ck.QuantTensor(BYTES.repeat(4, 1), scales, element=source, block=(1, -1)).to(device)
        result = ck.cast(tensor.mT, target).mT.to("cpu")
    assert (result.element, result.block) == (target, (1, -1))
    after = torch.from_numpy(values_of(target)[result.codes().numpy()]) * result.scales.double()
    finite = before.float().isfinite()
    assert not after.float()[~finite].isfinite().any()
    # FNUZ has one more binade at the bottom, which OCP rounds.
    slack = 0 if "fnuz" in target else values_of(source)[1] * scales.double().expand(4, 256)[finite]
    assert ((after - before)[finite].abs() <= slack).all()


@everywhere
def test_any_shape_and_strides(machine):
    values = torch.randn(3, 5, 14, generator=torch.Generator().manual_seed(0))
    with running_on(machine) as device:
        for view in (
            lambda x: x.permute(2, 0, 1)[::2],
            lambda x: x.flatten()[1:],
            lambda x: x[1, 2, 3],
            lambda x: x[:0],
        ):
            result = ck.cast(view(values.to(device)), torch.float8_e4m3fn)
            assert result.shape == view(values).shape
            np.testing.assert_array_equal(raw(result), reference(view(values).flatten().numpy(), "e4m3", True))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ck.cast(x, "e2m1"), ValueError, "element is 'e2m1'"),
        (lambda x: ck.cast(x, "bf16"), ValueError, "expected an eight-bit format"),
        (lambda x: ck.cast(x.int(), "e4m3"), TypeError, "x's dtype is torch.int32"),
        (lambda x: ck.cast([1.0], "e4m3"), TypeError, "x is a list"),
        (lambda x: ck.cast(x, "e4m3", rounding="up"), ValueError, "rounding is 'up'"),
        (lambda x: ck.cast(x, "e8m0", rounding="nearest"), ValueError, "rounding is 'nearest'"),
        (lambda x: ck.cast(x, "e8m0", saturate=False), ValueError, "saturate is False"),
        (lambda x: ck.cast(x, "e5m2", saturate=1), TypeError, "saturate is 1"),
        (lambda x: ck.cast(ck.quantize(x, "mxfp8"), "e5m2"), ValueError, "expected 'e4m3fnuz'"),
        (lambda x: ck.cast(ck.quantize(x, "mxfp4"), "e4m3"), ValueError, "x holds e2m1 codes"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(torch.ones(4, 32))


def test_a_lazily_negated_value_keeps_its_sign():
    assert ck.cast(torch.tensor([1 + 2j]).conj().imag, "e4m3").item() == -2
