"""Where quantize, cast and the norms can run, and the inputs and references that their tests share."""

import contextlib
import math

import ml_dtypes
import numpy as np
import pytest
import torch
import wave_model

from ck_bquant.gpu.target import Target

NUMPY_TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e8m0": ml_dtypes.float8_e8m0fnu,
}
GPU = pytest.param("gpu", marks=pytest.mark.gpu)
everywhere = pytest.mark.parametrize("machine", ["cpu", "model", GPU])
on_kernels = pytest.mark.parametrize("machine", ["model", GPU])
without_model = pytest.mark.parametrize("machine", ["cpu", GPU])
"""For sweeps: the wave model compiles each instance with the host's compiler, which takes a while."""


@contextlib.contextmanager
def running_on(machine):
    """Gives the device to put tensors on. `machine` may also name an architecture for the wave model."""
    model = None if machine in ("cpu", "gpu") else Target.named("sm_80" if machine == "model" else machine)
    with wave_model.quantizing_cpu_tensors(wave_model.WaveModel(model)) if model else contextlib.nullcontext():
        yield torch.device("cuda" if machine == "gpu" else "cpu")


def raw(tensor):
    return tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()


def assert_same_bytes(actual, expected):
    assert (actual.shape, actual.block, actual.element) == (expected.shape, expected.block, expected.element)
    assert actual.parts().keys() == expected.parts().keys()
    for mine, theirs in reversed(list(zip(actual.parts().values(), expected.parts().values(), strict=True))):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        assert mine.is_contiguous()
        np.testing.assert_array_equal(raw(mine), raw(theirs))


def awkward(shape, dtype, *, finite=False, seed=0):
    """Patches of very different sizes, down to subnormals and up to the largest value, with zeros of both signs."""
    generator = torch.Generator().manual_seed(seed)
    *stack, rows, columns = shape
    limits = torch.finfo(dtype)
    sizes = [1, 1, 1, 1e-3, 300, 1e-7, 0, limits.tiny, limits.tiny * limits.eps * 3, limits.tiny * 200, limits.max / 2]
    picks = torch.randint(len(sizes), (*stack, math.ceil(rows / 32), math.ceil(columns / 32)), generator=generator)
    size = torch.tensor(sizes, dtype=torch.float64)[picks].repeat_interleave(32, -1).repeat_interleave(32, -2)
    x = torch.randn(shape, generator=generator, dtype=torch.float64) * size[..., :rows, :columns]
    x = x.clamp(-limits.max, limits.max).to(dtype)
    specials = [0.0, -0.0] if finite else [0.0, -0.0, math.nan, -math.nan, math.inf, -math.inf]
    x.view(-1)[torch.randint(x.numel(), (len(specials),), generator=generator)] = torch.tensor(specials, dtype=dtype)
    return x


def mx_reference(x, element, rounding):
    """Codes, one to a byte, and scale bytes for blocks of 32 along the last axis, found by search."""
    values = x.double().numpy()
    columns = values.shape[-1]
    blocks = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, -columns % 32)]).reshape(*values.shape[:-1], -1, 32)
    largest = float(ml_dtypes.finfo(NUMPY_TYPES[element]).max)
    finite = np.isfinite(blocks).all(-1)
    blocks = np.where(finite[..., None], blocks, 0)
    amax, powers = np.abs(blocks).max(-1), 2.0 ** np.arange(-127, 128)
    if rounding == "even":
        steps = 2 ** (ml_dtypes.finfo(NUMPY_TYPES[element]).nmant + 1)
        mantissa, exponent = np.frexp(amax)
        amax = np.ldexp(np.rint(mantissa * steps) / steps, exponent)
    if rounding == "rceil":
        scales = np.searchsorted(powers * largest, amax)
    else:
        scales = np.maximum(np.searchsorted(powers * 2 ** math.floor(math.log2(largest)), amax, side="right") - 1, 0)
    scaled = np.clip(blocks / powers[scales][..., None], -largest, largest).astype(np.float32)
    codes = scaled.astype(NUMPY_TYPES[element]).view(np.uint8).reshape(*values.shape[:-1], -1)[..., :columns]
    return codes, np.where(finite, scales, 255)
