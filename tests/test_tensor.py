"""QuantTensor: known bytes, views, copies and errors."""

import copy
import io
import pickle

import ml_dtypes
import numpy as np
import pytest
import torch

import ck_bquant as ck
from ck_bquant.tensor_ops.layouts import LAYOUTS, lay_out

ONE = torch.ones(1, 1)
WHOLE = (-1, -1)


def u8(rows):
    return torch.tensor(rows, dtype=torch.uint8)


def sample(scheme="int4_g32_zp", shape=(37, 71)):
    return ck.quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), scheme)


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize(("element", "values"), [("int4", [-7, 7]), ("pk_int4", [7, -7]), ("e2m1", [0.5, -6])])
def test_nibble_order_along_either_axis(element, values):
    for shape in ((1, 2), (2, 1)):
        q = ck.QuantTensor(u8([[0xF1]]), ONE, element=element, block=WHOLE, shape=shape)
        assert q.dequantize().flatten().tolist() == values


@pytest.mark.parametrize(
    ("element", "dtype"),
    [
        ("int8", np.int8),
        ("e4m3", ml_dtypes.float8_e4m3fn),
        ("e5m2", ml_dtypes.float8_e5m2),
        ("e4m3fnuz", ml_dtypes.float8_e4m3fnuz),
        ("e5m2fnuz", ml_dtypes.float8_e5m2fnuz),
    ],
)
def test_every_byte(element, dtype):
    codes = np.arange(256, dtype=np.uint8)[None]
    q = ck.QuantTensor(torch.from_numpy(codes), ONE, element=element, block=WHOLE)
    np.testing.assert_array_equal(q.dequantize().numpy(), codes.view(dtype).astype(np.float32))


def test_e8m0_scales_at_both_ends():
    scales = u8([[0, 127, 254, 255]]).view(torch.float8_e8m0fnu)
    q = ck.QuantTensor(u8([[1, 1, 1, 1]]), scales, element="int8", block=(1, 1))
    np.testing.assert_array_equal(q.dequantize().numpy(), [[2.0**-127, 1, 2.0**127, np.nan]])


def test_zeros_with_an_odd_length_and_a_short_last_block():
    scales, zeros = torch.tensor([[2.0, 10.0]]), u8([[1, 15]])
    q = ck.QuantTensor(u8([[0x30, 0x05]]), scales, element="int4", block=(1, 2), shape=(1, 3), zeros=zeros)
    assert q.dequantize().tolist() == [[-2, 4, -100]]


def test_a_transpose_is_a_view_of_the_callers_memory():
    data = u8([[1, 2, 3], [4, 5, 6]])
    q = ck.QuantTensor(data, torch.tensor([[1.0], [2.0]]), element="int8", block=(1, -1)).T
    data[0, 0] = 9
    assert (q.shape, q.block) == ((3, 2), (-1, 1))
    assert q.dequantize().tolist() == [[9, 8], [2, 10], [3, 12]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("scheme", ["int4_g32_zp", "fp8_block", "fp8_tensor", "mxfp4"])
@pytest.mark.parametrize("shape", [(37, 71), (2, 64, 128)])
def test_every_copy_is_equal(scheme, shape, device):
    plain = sample(scheme, shape)
    values = plain.dequantize()
    shuffled = plain.to(device).preshuffle()
    for q, expected in ((plain, values), (plain.mT, values.mT), (shuffled, values), (shuffled.mT, values.mT)):
        pickled, saved = pickle.loads(pickle.dumps(q)), through_torch_save(q)
        assert pickled.shuffle is None and saved.shuffle is None
        for other in (q.plain(), q.preshuffle(), q.to("cpu"), copy.deepcopy(q), pickled, saved):
            assert torch.equal(other.dequantize().cpu(), expected)


@pytest.mark.parametrize("shape", [(256, 64), (64, 256)])
def test_a_weight_with_one_scale_is_shuffled_along_k(shape):
    assert sample("fp8_tensor", shape).preshuffle().packed_axis == -1


@pytest.mark.parametrize("layout", LAYOUTS)
def test_lay_out(layout):
    a, b = torch.arange(5.0 * 71).view(5, 71), sample().preshuffle().T
    laid_a, laid_b = lay_out(a, b, layout)
    assert torch.equal(laid_a, a) and torch.equal(laid_b.dequantize(), b.dequantize())
    assert "".join("R" if part.stride(1) == 1 else "C" for part in (laid_a, laid_b.data, laid_b.scales)) == layout
    assert laid_b.data.shape == ((71, 19) if layout[1] == "R" else (36, 37))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"element": "nf3"}, ValueError, "element is 'nf3'"),
        ({"shape": None}, ValueError, "shape is None"),
        ({"shape": (4, 4)}, ValueError, r"data has shape \(4, 4\); expected"),
        ({"block": 32}, TypeError, "block is 32"),
        ({"data": torch.zeros(4, 4)}, TypeError, "data's dtype is torch.float32"),
        ({"scales": torch.ones(2, 2)}, ValueError, r"scales has shape \(2, 2\); expected \(1, 1\)"),
        ({"scales": ONE.to("meta")}, ValueError, "scales is on meta"),
        ({"zeros": ONE}, TypeError, "zeros's dtype"),
        ({"element": "e2m1", "zeros": u8([[0]])}, ValueError, "zeros were given for e2m1"),
    ],
)
def test_bad_input(changes, error, message):
    good = {"data": u8([[0] * 4] * 4), "scales": ONE, "element": "int4", "block": WHOLE, "shape": (4, 8)}
    with pytest.raises(error, match=message):
        ck.QuantTensor(**good | changes)


def test_fields_are_read_only():
    with pytest.raises(AttributeError, match="read-only"):
        sample().block = (1, 64)
