"""Every scheme and layout has GPU kernels, and they give the bytes of the torch ops."""

import itertools
from dataclasses import replace

import pytest
import torch
import wave_model
from placement import place
from quant_routes import assert_same_bytes, awkward, on_kernels, running_on

import ck_bquant as ck
from ck_bquant.formats.descriptions import Array
from ck_bquant.gpu.backend import GpuBackend
from ck_bquant.gpu.jit.machine import Machine
from ck_bquant.gpu.target import Target
from ck_bquant.ops.eager.quantize import round_trip
from ck_bquant.plan.launches import Buffer, Plan

E8M0 = torch.float8_e8m0fnu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ZP = ck.SCHEMES["int4_g32_zp"]
NVFP4 = ck.SCHEMES["nvfp4"]


@pytest.mark.parametrize("name", ck.SCHEMES)
def test_no_named_scheme_takes_torch_ops(name):
    backend, config = GpuBackend(torch.device("cpu"), Machine(Target.named("sm_90a"))), ck.QuantizeConfig()
    plan, values = Plan(()), torch.empty(4096, 4096, dtype=BF16, device="meta")
    for x in (Buffer("x", Array.of(each)) for each in (values, values.T)):
        backend.quantize(plan, x, ck.SCHEMES[name], config)
        backend.rms_norm(plan, x, Buffer("weight", Array.of(values[0])), x, ck.SCHEMES[name], 1e-6, config)
    assert plan.launches and plan.launches == plan.kernels


@on_kernels
@pytest.mark.parametrize(
    ("scheme", "dtype", "shape", "order", "storage"),
    [
        ("int4_g128", BF16, (70, 1152), "R", "padded"),
        ("int4_g32", FP16, (2, 136, 264), "C", "tight"),
        ("int4_g64_zp", FP32, (70, 301), "C", "spread"),
        ("int8_row", BF16, (37, 2880), "R", "tight"),
        (replace(ZP, element="pk_int4", block=(1, -1)), BF16, (70, 1031), "R", "odd"),
        (replace(ZP, block=(-1, -1), scale_dtype=FP32), FP16, (3, 33, 40), "R", "tight"),
        (ck.Scheme("int4", (1, -1)), BF16, (2, 40000), "R", "tight"),
        (replace(ZP, element="pk_int4", block=(32, 1)), BF16, (130, 133), "R", "tight"),
        (ck.Scheme("pk_int4", (64, 1), E8M0), FP32, (136, 136), "C", "tight"),
        (replace(ZP, block=(16, 32)), FP16, (70, 136), "R", "tight"),
        (ck.Scheme("int8", (8, 1)), BF16, (70, 136), "R", "tight"),
        ("int2_g32", BF16, (70, 136), "R", "tight"),
        ("int3_g64_zp", FP16, (70, 133), "R", "odd"),
        ("int3_g128", BF16, (72, 264), "C", "tight"),
        (ck.Scheme("int5", (32, 1)), BF16, (70, 139), "R", "tight"),
        ("int6_g32_zp", BF16, (9, 4104), "R", "padded"),
        ("int8_g32_zp", FP32, (70, 136), "R", "tight"),
        (ck.Scheme("nf4", (16, 1)), BF16, (70, 133), "R", "tight"),
        ("fp8_block", BF16, (264, 136), "C", "padded"),
        ("int4_g64_whole", BF16, (2, 37, 2880), "R", "tight"),
        ("int4_g64_whole", FP32, (70, 133), "R", "odd"),
        (NVFP4, BF16, (3, 70, 264), "R", "tight"),
        (replace(NVFP4, element="int8", block=(1, 32)), FP16, (70, 133), "R", "odd"),
        ("mxfp4", FP32, (8, 520), "C", "tight"),
    ],
    ids=str,
)
def test_kernels_match_torch_ops(machine, scheme, dtype, shape, order, storage):
    for finite in (False, True):
        x = awkward(shape, dtype, finite=finite)
        expected = ck.quantize(x, scheme)
        with running_on(machine) as device, wave_model.launches() as names:
            placed = x.mT.contiguous().to(device).mT if x.ndim == 3 and order == "C" else x.to(device)
            assert_same_bytes(
                ck.quantize(placed if x.ndim == 3 else place(x, order, storage, device), scheme), expected
            )
        assert names


@on_kernels
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [
        (ck.Scheme("int4", (1, 8)), BF16),
        (ck.Scheme("int4", (1, 8), FP16), FP32),
        (ck.Scheme("int4", (1, 8), E8M0, scale_rounding="floor"), BF16),
        (ck.Scheme("int4", (1, 8), E8M0), FP32),
        (replace(ZP, block=(1, 8)), FP32),
        (replace(ZP, block=(1, 8), scale_dtype=FP32), BF16),
        (replace(ZP, block=(1, 8), scale_dtype=E8M0), FP16),
        (ck.Scheme("int8", (1, 8), E8M0), BF16),
        (ck.Scheme("int8", (1, 8), FP32), FP32),
        (ck.Scheme("e4m3", (1, 8)), FP16),
        (ck.Scheme("nf4", (1, 8), FP32), FP32),
        (ck.Scheme("int2", (1, 8)), BF16),
        (ck.Scheme("uint8", (1, 8), zero_point=True), FP32),
        (ck.Scheme("int4", (1, 8), torch.float8_e4m3fn), FP16),
        (ck.Scheme("e2m1", (1, 8), torch.float8_e5m2), FP16),
        (replace(NVFP4, block=(1, 8)), FP16),
        (ck.Scheme("e2m1", (1, 8), BF16), FP32),
    ],
    ids=str,
)
def test_scales_of_every_magnitude_and_ties(machine, scheme, dtype):
    generator, count = torch.Generator().manual_seed(0), 6000
    bits = torch.randint(2 ** (8 * dtype.itemsize - 1), (count, 1), generator=generator)
    largest = bits.to(torch.int32 if dtype == FP32 else torch.int16).view(dtype)
    # Thirtieths land on ties of the codes and of the zeros.
    fractions = torch.rand(count, 8, generator=generator), torch.randint(31, (count, 8), generator=generator) / 30
    x = torch.cat([largest * (each - shift) for each, shift in itertools.product(fractions, (0.5, 0.1, 1))]).to(dtype)
    expected = ck.quantize(x, scheme)
    with running_on(machine) as device:
        assert_same_bytes(ck.quantize(x.to(device), scheme), expected)


@on_kernels
@pytest.mark.parametrize(
    ("scheme", "dtype"),
    [("int8_row", FP32), ("int5_g32_zp", BF16), ("nf4", FP16), (replace(ZP, element="pk_int4"), BF16)],
    ids=str,
)
def test_round_trips_of_integers(machine, scheme, dtype):
    x = awkward((70, 136), BF16)
    expected = ck.quantize(x, scheme).dequantize(dtype)
    with running_on(machine) as device:
        actual = round_trip(x.to(device), scheme, dtype)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@on_kernels
@pytest.mark.parametrize("element", ["int8", "pk_int4", "int3", "nf4"])
def test_integers_under_given_scales(machine, element):
    x, scheme = awkward((70, 73), BF16), ck.Scheme(element, (1, 32))
    scales = torch.tensor([0.37, -0.5, 0, torch.nan, torch.inf, 1e-40, 3e4]).repeat(30).view(70, 3)
    expected = ck.quantize(x, scheme, scales=scales)
    with running_on(machine) as device:
        assert_same_bytes(ck.quantize(x.to(device), scheme, scales=scales.to(device)), expected)


@on_kernels
def test_nf4_changes_its_code_just_above_each_midpoint(machine):
    values = ck.QuantTensor(
        torch.arange(8, dtype=torch.uint8)[None] * 34 + 16,
        torch.ones(1, 1),
        element="nf4",
        block=(1, 16),
        shape=(1, 16),
    ).dequantize(FP32)[0]
    midpoints = (values[:-1] + values[1:]) / 2
    x = torch.stack([torch.cat((each, values[:1])) for each in (midpoints, midpoints.nextafter(values[1:]))])
    with running_on(machine) as device:
        assert ck.quantize(x.to(device), "nf4").codes().tolist() == [[*range(15), 0], [*range(1, 16), 0]]


@on_kernels
def test_given_outer_scales(machine):
    x = awkward((72, 264), BF16)
    kinds = torch.tensor([0.37, -0.5, 0, torch.nan, torch.inf, 1e-40, 3e4, 1e-4, 3e38])
    for scales in (kinds.repeat(8)[:, None], *kinds.view(-1, 1, 1)):
        expected = ck.quantize(x, NVFP4, scales=scales)
        with running_on(machine) as device, wave_model.launches() as names:
            assert_same_bytes(ck.quantize(x.to(device), NVFP4, scales=scales.to(device)), expected)
        assert len(names) == 1


@on_kernels
@pytest.mark.parametrize(
    ("scheme", "dtype", "given"),
    [
        ("fp8_row", BF16, None),
        (replace(ZP, block=(1, -1)), FP32, None),
        ("fp8_tensor", FP16, None),
        ("fp8_tensor", BF16, 0.1),
        (NVFP4, BF16, None),
        ("int4_g64_whole", BF16, None),
        (replace(ck.SCHEMES["int4_g64_whole"], block=(1, 128)), FP32, None),
    ],
    ids=str,
)
def test_large_column_major_inputs_are_read_in_place(machine, scheme, dtype, given, monkeypatch):
    monkeypatch.setattr("ck_bquant.gpu.quant.kernels._FEW_VALUES", 0)
    for finite in (False, True):
        x, scales = awkward((2, 1096, 72), dtype, finite=finite), given and torch.full((2, 1, 1), given)
        expected = ck.quantize(x.mT, scheme, scales=scales)
        with running_on(machine) as device, wave_model.launches() as names:
            assert_same_bytes(ck.quantize(x.to(device).mT, scheme, scales=given and scales.to(device)), expected)
        assert ("UnderOuterScale" if scheme is NVFP4 else "TransposedRows") in names[-1]
        assert "strided" not in names[-1]


@on_kernels
@pytest.mark.parametrize("scheme", ["int8_row", "int4_g32_zp"])
def test_a_column_major_norm_is_quantized_as_it_would_be_afterwards(machine, scheme, monkeypatch):
    monkeypatch.setattr("ck_bquant.gpu.quant.kernels._FEW_VALUES", 0)
    torch.manual_seed(0)
    with running_on(machine) as device:
        x, weight = torch.randn(264, 136).to(device, BF16).T, torch.randn(264).to(device, BF16)
        actual, normed = (
            ck.rms_norm_quantize(x, weight, scheme, eps=1e-6),
            ck.rms_norm(x.contiguous(), weight, eps=1e-6),
        )
    assert_same_bytes(actual, ck.quantize(normed.cpu(), scheme))
