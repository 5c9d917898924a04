"""A float64 GEMM and the accuracy promise, in NumPy and ml_dtypes. It shares no code with the library."""

import functools
import math

import ml_dtypes
import numpy as np

DTYPES = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e8m0": ml_dtypes.float8_e8m0fnu,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e4m3fnuz": ml_dtypes.float8_e4m3fnuz,
    "e5m2fnuz": ml_dtypes.float8_e5m2fnuz,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "int8": np.int8,
}
GATED = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
OFFSET_BITS = {"int2": 2, "int3": 3, "int4": 4, "pk_int4": 4, "int5": 5, "int6": 6, "uint8": 8}
"""The integers whose codes stand for themselves less a zero."""
# From the appendix of the QLoRA paper.
NF4 = np.float32(
    [-1, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036, 0, 0.0795803, 0.1609302,
     0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1]
)  # fmt: skip


def bits_of(element):
    return {**OFFSET_BITS, "e2m1": 4, "nf4": 4}.get(element, 8)


def bytes_for(element, count):
    return math.ceil(count * bits_of(element) / 8)


def widened(values):
    with np.errstate(invalid="ignore"):
        return values.astype(np.float64)


def code_values(element):
    """What each code stands for."""
    codes = np.arange(2 ** bits_of(element), dtype=np.uint8)
    if element in OFFSET_BITS:
        return codes - len(codes) / 2
    return widened(NF4 if element == "nf4" else codes.view(DTYPES[element]))


def unpack(data, element, shape, packed_axis):
    """One code to a byte."""
    if (bits := bits_of(element)) == 8:
        return data
    stream = np.unpackbits(data, packed_axis, bitorder="little")
    first_bits = (np.arange(shape[packed_axis]) ^ (element == "pk_int4")) * bits
    return sum(stream.take(first_bits + bit, packed_axis) << bit for bit in range(bits))


def pack(codes, element, packed_axis):
    """The inverse of `unpack`, for elements whose first code lies lowest."""
    lines = np.moveaxis(codes, packed_axis, -1)
    stream = np.unpackbits(lines[..., None], -1, bits_of(element), "little").reshape(len(lines), -1)
    return np.moveaxis(np.packbits(stream, -1, "little"), -1, packed_axis)


def dequantize(codes, element, block, scales, zeros=None):
    sizes = [max(extent, 1) if size == -1 else size for size, extent in zip(block, codes.shape, strict=True)]
    block_of = np.ix_(*(np.arange(extent) // size for size, extent in zip(sizes, codes.shape, strict=True)))
    values = code_values(element)[codes] if zeros is None else widened(codes) - zeros[block_of]
    return values * widened(scales)[block_of]


def activate(name, sums):
    def logistic(x):
        return (1 + np.tanh(x / 2)) / 2

    def swiglu(limit=np.inf, alpha=1, beta=0, halves=True):
        gate, up = np.split(sums, 2, axis=1) if halves else (sums[:, 0::2], sums[:, 1::2])
        gate = np.minimum(gate, limit)
        return (np.clip(up, -limit, limit) + beta) * gate * logistic(alpha * gate)

    clamped_swiglu = functools.partial(swiglu, limit=7, alpha=1.702, beta=1, halves=False)
    if name == "clamped_swiglu":
        return clamped_swiglu()
    if "(" in name:
        return eval(name, {"swiglu": swiglu, "clamped_swiglu": clamped_swiglu})
    if name in GATED:
        gate, up = np.split(sums, 2, axis=1)
        return activate(GATED[name], gate) * up
    if name == "gelu":
        return sums * (1 + np.vectorize(math.erf, otypes=[float])(sums / math.sqrt(2))) / 2
    if name == "gelu_tanh":
        return sums * (1 + np.tanh(math.sqrt(2 / math.pi) * (sums + 0.044715 * sums**3))) / 2
    return {"relu": np.maximum(sums, 0), "silu": sums * logistic(sums)}[name]


def assert_product(out, a, b, bias, *, a_dtype, out_dtype, activation=None):
    """`out` is activation(a @ b + bias), as accurately as promised. All four arrays are float64."""
    tolerance = 1e-2 if activation else 4e-3 if "bf16" in (a_dtype, out_dtype) else 1e-3
    with np.errstate(invalid="ignore"):
        exact = a @ b + bias
        # The size that a sum of these terms has when they neither cancel nor line up.
        typical = np.sqrt(a**2 @ b**2 + bias**2)
        if activation:
            exact, typical = (
                activate(activation, exact),
                abs(activate(activation, typical)) + abs(activate(activation, abs(exact) + typical)) / 4,
            )
    assert out.shape == exact.shape
    finite = np.isfinite(exact)
    np.testing.assert_array_equal(out[~finite], exact[~finite], "NaN and infinity must stay as they are")
    error, exact, typical = (np.where(finite, x, 0) for x in (out - np.where(finite, exact, 0), exact, typical))

    # A few wrong outputs would vanish in the norm.
    spacing_at_zero = float(ml_dtypes.finfo(DTYPES[out_dtype]).smallest_subnormal)
    wrong = np.argwhere(~(abs(error) <= 3 * tolerance * (typical + abs(exact)) + spacing_at_zero))
    assert len(wrong) == 0, (
        f"{len(wrong)} of {out.size} outputs are wrong, from {wrong.min(0)} to {wrong.max(0)}; "
        f"{wrong[0]} is {out[tuple(wrong[0])]}, not {exact[tuple(wrong[0])]}"
    )
    # The promise leaves out cancellation. The whole has that only if it is a handful of outputs, but a row or a column
    # has it by chance wherever one output dominates, so there the floor is the size without any.
    for axis, slack, floor, name in ((None, 1, 0.5, "the whole"), (1, 2.5, 1, "row"), (0, 2.5, 1, "column")):
        errors, sizes, typicals = (np.linalg.norm(x, axis=axis) for x in (error, exact, typical))
        bounds = slack * tolerance * np.maximum(sizes, floor * typicals)
        underflow = spacing_at_zero * (axis is not None) * math.sqrt(max(out.shape))
        wrong = np.flatnonzero(errors > bounds + underflow)
        assert len(wrong) == 0, f"{name} {wrong[0]} is off by {np.ravel(errors)[wrong[0]] / np.ravel(sizes)[wrong[0]]}"
