"""The CDNA instances on the wave model. Those marked gpu run the same cases on whatever GPU there is."""

import numpy as np
import pytest
import torch
from amd_cases import FORMATS, FUSED, MX, W4A16, W8A8
from cases import build, check, to_float64, uniform
from routes import AMD, Route, on, on_pairs

import ck_bquant as ck

ON_GPU = Route("gpu", "portable")
# These take the same paths through NVIDIA's atom: with FP8 instructions, and without.
NVIDIA = [Route("sm_89", "portable"), Route("sm_80", "portable")]
PAIRS = [
    *((route, case) for case in FORMATS for route in (*AMD, ON_GPU)),
    *((NVIDIA[0], case) for case in list(FORMATS)[3:8:2]),
    *((NVIDIA[1], case) for case in list(FORMATS)[-1:]),
]
SCHEDULES = {
    "portable_m128_n128_k32_w8": W4A16.but(shape=(150, 140, 100)),
    "portable_m64_n128_k128_w8": MX.but(shape=(70, 140, 300)),
    "portable_m32_n64_k32_w4": W8A8,
}


@on_pairs(PAIRS)
def test_format(route, case):
    check(route, case)
    check(route, case.but(values="one_hot"))


@on_pairs((route, case) for route, case in PAIRS if case.a not in ("int8", "e2m1"))
def test_nan_and_infinity_reach_their_outputs_and_no_others(route, case):
    check(route, case.but(values="special"))


@on_pairs((route, case) for case in FUSED for route in (*AMD, ON_GPU))
def test_grouped_and_fused(route, case):
    check(route, case)


@on_pairs((Route(route.machine, config), case) for config, case in SCHEDULES.items() for route in (*AMD, ON_GPU))
def test_schedule(route, case):
    check(route, case)


@on(AMD)
@pytest.mark.parametrize("groups", [256, 257])
def test_the_last_group_that_a_wave_searches_at_once_and_the_next(route, groups):
    check(route, W4A16.but(shape=(3, 16, 256), groups=(0,) * (groups - 1) + (2,)))


@on([*AMD, ON_GPU])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e4m3fnuz], ids=["ocp", "fnuz"])
def test_every_byte_keeps_its_value_in_either_flavour(route, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=route.device)
    element = "e4m3" if dtype == torch.float8_e4m3fn else "e4m3fnuz"
    b = uniform(element, codes.tolist(), torch.ones(1, 1), shape=(32, 256), block=(-1, -1), device=route.device)
    out = route.gemm(codes.view(dtype)[:, None].repeat(1, 32), b, out_dtype=torch.float32)
    values = to_float64(codes.view(dtype))
    np.testing.assert_array_equal(to_float64(out), 32 * np.outer(values, values))


@on([*AMD, ON_GPU])
@pytest.mark.parametrize(("a_byte", "b_byte"), [(0, 254), (254, 0)])
def test_the_ends_of_e8m0_cancel(route, a_byte, b_byte):
    def operand(byte):
        scales = torch.full((4, 16), byte, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        return uniform("e4m3", 0x7E, scales, shape=(128, 16), block=(32, 1), device=route.device)

    assert (route.gemm(operand(a_byte).T, operand(b_byte), out_dtype=torch.float32) == 128 * 448**2).all()


@on([AMD[0], ON_GPU])
@pytest.mark.parametrize("layout", ["RCR", "RRR", "RSR"], ids=["along_k", "across_k", "shuffled"])
def test_four_bit_a_in_each_layout(route, layout):
    # Past an odd K, both operands hold codes that do not stand for zero.
    transposed = build(W4A16.but(layout=layout, shape=(1, 21, 77)), route.device)
    operands = build(W4A16.but(shape=(21, 40, 77)), route.device)
    out = route.gemm(transposed.b.T, operands.b, out_dtype=torch.float32)
    np.testing.assert_allclose(to_float64(out), transposed.weights.T @ operands.weights, atol=1e-5)


@on(AMD)
@pytest.mark.parametrize(("pipeline", "need"), [("decode", "an NVIDIA GPU"), ("hopper", "an sm_90 GPU")])
def test_nvidias_pipelines_are_refused(route, pipeline, need):
    operands = build(W4A16, route.device)
    with pytest.raises(ValueError, match=f"needs {need}"):
        ck.gemm(operands.a, operands.b, config=pipeline)
