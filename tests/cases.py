"""The one generator of GEMM test cases, for every back end."""

import zlib
from dataclasses import dataclass, fields, replace

import ml_dtypes
import numpy as np
import reference
import torch
from placement import GUARD_BYTES, Placed, place

import ck_bquant as ck

TORCH_DTYPES = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "e8m0": torch.float8_e8m0fnu,
}
_DTYPE_NAMES = {dtype: name for name, dtype in TORCH_DTYPES.items()}
_SCALE_OCTAVES = 5


@dataclass(frozen=True)
class Case:
    element: str = "int4"
    layout: str = "RCR"
    """R or C for each of A, B and B's scales. B may be S, preshuffled, or T, preshuffled for its transpose."""
    block: tuple[int, int] = (128, 1)
    scale: str = "bf16"
    a: str = "bf16"
    shape: tuple[int, int, int] = (40, 152, 392)
    """M, N and K."""
    zeros: bool = False
    bias: str | None = None
    out: str | None = None
    out_order: str = "R"
    storage: str = "padded"
    """How B's codes lie; see Placed."""
    others: str = "padded"
    """How all other operands lie."""
    values: str = "random"
    """With "one_hot" each output is one weight. "special" plants NaN and infinity."""

    def __str__(self):
        shown = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        words = (f"{name}={getattr(self, name)}" for name in shown)
        return ",".join(words).replace(", ", "x").replace("(", "").replace(")", "") or "plain"

    def but(self, **changes):
        return replace(self, **changes)

    def with_m(self, m):
        return self.but(shape=(m, *self.shape[1:]))

    def fitted_to(self, route):
        """The decode pipeline takes K in whole 16-byte chunks: of B, or of A if B is shuffled and so padded."""
        if route.pipeline != "decode":
            return self
        chunk = 16 if self.element not in reference.FOUR_BIT else 8 if self.layout[1] == "S" else 32
        m, n, k = self.shape
        return self.but(shape=(m, n, k + -k % chunk))


@dataclass
class Operands:
    a: torch.Tensor
    b: ck.QuantTensor
    bias: torch.Tensor | None
    weights: np.ndarray
    """The values of `b`, from the reference."""

    def assert_product(self, out):
        bias = 0.0 if self.bias is None else to_float64(self.bias)
        dtypes = {"a_dtype": _DTYPE_NAMES[self.a.dtype], "out_dtype": _DTYPE_NAMES[out.dtype]}
        assert out.shape[:-1] == self.a.shape[:-1]
        a, out = (to_float64(torch.atleast_2d(x).flatten(0, -2)) for x in (self.a, out))
        reference.assert_product(out, a, self.weights, bias, **dtypes)


def check(route, case):
    """Runs a case into a poisoned `out`, and compares it with the reference."""
    operands = build(case, route.device)
    dtype = TORCH_DTYPES[case.out or case.a]
    out = Placed(case.shape[:2], dtype, case.out_order, case.others, route.device, guard_bytes=GUARD_BYTES)
    arguments = {"bias": operands.bias, "out": out.matrix}
    if route.pipeline:
        assert ck.explain(operands.a, operands.b, config=route.config, **arguments).pipeline == route.pipeline
    assert route.gemm(operands.a, operands.b, **arguments) is out.matrix
    operands.assert_product(out.take())


def build(case, device, seed=0):
    random = np.random.default_rng([zlib.crc32(str(case).encode()), seed])
    b, weights = _random_b(random, case, device)
    m, n, k = case.shape
    # Sums come out near 1 whatever the format, so that they fit fp16 and the bias matters.
    size = np.sqrt(np.square(weights[np.isfinite(weights)]).sum() / max(n, 1)) or 1.0
    a, bias = random.standard_normal((m, k)) / size, random.standard_normal((1, n))
    if case.values == "one_hot":
        a, bias = (random.integers(k, size=(m, 1)) == np.arange(k)) / size, 0 * bias
    if case.values == "special" and m > 1:
        a[random.integers(m), random.integers(k)] = np.nan
    return Operands(
        place(_to_torch(a, case.a), case.layout[0], case.others, device),
        b,
        place(_to_torch(bias, case.bias), "R", case.others, device)[0] if case.bias else None,
        weights,
    )


def uniform(element, code, scales, *, shape, block, device):
    """A column-major [K, N] operand that holds one code throughout, or a row of codes, one for each column."""
    k, n = shape
    four_bit = element in reference.FOUR_BIT
    byte = torch.tensor(code, dtype=torch.uint8) * (0x11 if four_bit else 1)
    data = place(byte.expand((k + 1) // 2 if four_bit else k, n), "C", "padded", device)
    return ck.QuantTensor(data, scales.to(device), element=element, block=block, shape=shape)


def to_float64(tensor):
    return tensor.detach().cpu().double().numpy()


def _random_b(random, case, device):
    _, n, k = case.shape
    _, order, grid_order = case.layout
    packed_axis = 1 if order in "RT" else 0
    stored = [k, n]
    if case.element in reference.FOUR_BIT:
        stored[packed_axis] = (stored[packed_axis] + 1) // 2
    data = _random_bytes(random, case, stored)
    grid = tuple(1 if size == -1 else -(-extent // size) for size, extent in zip(case.block, (k, n), strict=True))
    scales = _rounded(_random_scales(random, case, grid), case.scale)
    zeros = random.integers(16, size=grid, dtype=np.uint8) if case.zeros else None

    codes = reference.unpack(data, case.element, (k, n), packed_axis)
    weights = reference.dequantize(codes, case.element, case.block, scales, zeros)
    b = ck.QuantTensor(
        place(torch.from_numpy(data), "CR"[packed_axis], case.storage, device),
        place(_to_torch(scales, case.scale), grid_order, case.others, device),
        element=case.element,
        block=case.block,
        shape=(k, n),
        zeros=place(torch.from_numpy(zeros), grid_order, case.others, device) if case.zeros else None,
    )
    return b.preshuffle() if order in "ST" else b, weights


def _random_bytes(random, case, shape):
    """Every byte that holds finite codes, about equally often."""
    every_byte = np.arange(256, dtype=np.uint8)
    is_finite = np.isfinite(np.resize(reference.code_values(case.element), 256))
    data = random.permutation(np.resize(random.permutation(every_byte[is_finite]), shape[0] * shape[1])).reshape(shape)
    if case.values == "special":
        for byte in every_byte[~is_finite]:
            data[tuple(random.integers(shape))] = byte
    return data


def _random_scales(random, case, grid):
    """Neighbours differ in their exponent, so they stay distinct in the coarsest type."""
    row_steps, column_steps = (random.integers(1, _SCALE_OCTAVES, size=count).cumsum() for count in grid)
    scales = 2.0 ** (np.add.outer(row_steps, column_steps) % _SCALE_OCTAVES)
    if case.scale != "e8m0":
        scales *= random.uniform(1, 1.7, grid) * random.choice([1, 1, 1, -1], grid)
    values = reference.code_values(case.element)
    smallest_normal = float(ml_dtypes.finfo(reference.DTYPES[case.scale]).smallest_normal)
    scales *= max(2.0 ** -np.ceil(np.log2(values[np.isfinite(values)].max()) + _SCALE_OCTAVES), smallest_normal)
    if case.values == "special" and grid[1] > 1:
        scales[tuple(random.integers(grid))] = np.nan
    return scales


def _rounded(values, dtype):
    return values.astype(np.float32).astype(reference.DTYPES[dtype])


def _to_torch(values, dtype):
    rounded = _rounded(values, dtype)
    return torch.from_numpy(rounded.view(f"i{rounded.itemsize}")).view(TORCH_DTYPES[dtype])
