"""The fused block of examples/fused_block.py."""

import runpy
from pathlib import Path

import pytest
import torch
from routes import PLANNED, on

import ck_bquant as ck

EXAMPLE = runpy.run_path(str(Path(__file__).resolve().parent.parent / "examples" / "fused_block.py"))


def test_the_fused_block_loses_no_more_than_the_steps_apart(capsys):
    EXAMPLE["main"]()
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()]
    assert len(errors) == 4
    for fused, unfused in (errors[:2], errors[2:]):
        assert fused < min(0.1, 1.1 * unfused)


@on([PLANNED[0], PLANNED[-1]])
@pytest.mark.parametrize("scheme", ["fp8_g128", "mxfp8"])
def test_the_fused_block_against_float64_steps(route, scheme):
    torch.manual_seed(0)
    x, gain = (torch.randn(shape, device=route.device) for shape in ((20, 256), 256))
    weights = [
        ck.quantize(torch.randn(n, k, device=route.device) / 16, "int4_g128") for n, k in ((768, 256), (256, 384))
    ]

    def product(values, weight):
        return ck.quantize(values.float(), scheme).dequantize(torch.float64) @ weight.dequantize(torch.float64).T

    normed = x.double() * (x.double().square().mean(-1, keepdim=True) + 1e-5).rsqrt() * gain
    gate, up = product(normed, weights[0]).chunk(2, -1)
    expected = product((gate * gate.sigmoid() * up).bfloat16(), weights[1])
    block = torch.compile(EXAMPLE["fused_block"], fullgraph=True, backend="aot_eager")
    # A value near a tie may round to the neighbouring FP8 code.
    assert (block(x, gain, *weights, scheme) - expected).norm() < 2e-2 * expected.norm()
