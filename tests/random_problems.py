"""Seeded random GEMMs: formats, blocks, layouts, strides, offsets, shapes and configs."""

import random

from cases import DENSE, HARD_VALUES, TORCH_DTYPES, Case, build
from placement import Placed
from reference import GATED, OFFSET_BITS, bits_of

from ck_bquant.gpu.gemm.planner import all_choices
from ck_bquant.plan.validation import describe

ELEMENTS = ("int4", "int4", "pk_int4", "e2m1", "int8", "e4m3", "e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz")
ELEMENTS += ("int2", "int3", "int5", "int6", "uint8", "nf4")
INT8_SCHEMES = ("int8_row", "int8_row", "int8_g32", "int8_g128")
WITH_OWN_LOOPS = {
    "e2m1": {"block": (32, 1), "scale": "e8m0", "a": "e4m3"},
    "int4": {"block": (64, 1), "scale": "e4m3", "outer": "n", "whole": True, "a": "int8"},
    "int8": {"block": (-1, 1), "a": "int8"},
}
"""Formats that take a loop of their own if a token has one scale, and which chance would seldom put together."""
STORAGES = ("padded", "padded", "padded", "tight", "odd", "spread")


def random_format(rng):
    """The part of a case that decides which kernel is compiled."""
    element = rng.choice(ELEMENTS)
    a = rng.choice(("bf16", "bf16", "bf16", "fp16", "fp16", "fp32", "e4m3", "e4m3", "e5m2"))
    grouped = rng.random() < 0.2
    case = Case(
        element=element,
        layout=rng.choice("RRC") + rng.choice("RCSS" if bits_of(element) < 8 else "RCC") + rng.choice("RC"),
        block=(rng.choice((32, 64, 96, 128, 128, 256, -1, 1, 20)), rng.choice((1, 1, 1, 5, 32, 128, -1))),
        scale=rng.choice(tuple(TORCH_DTYPES)),
        a=a,
        zeros=element in OFFSET_BITS and rng.random() < 0.4,
        bias=rng.choice((None, *DENSE)),
        out=rng.choice((None, None, *DENSE)),
        out_order=rng.choice("RRRC"),
        storage=rng.choice(("padded",) * 6 + STORAGES),
        others=rng.choice(STORAGES),
        a_block=(rng.choice((1, 1, 1, 128, -1)), rng.choice((32, 128, 128, -1))),
        a_scale=rng.choice(("fp32", "e8m0")),
        a_quant=rng.choice((None, None, None, "fp8_g128", "mxfp8")) if a in DENSE else None,
        activation=rng.choice((None,) * 6 + ("gelu", "swiglu", "clamped_swiglu")),
        groups=(1,) if grouped else None,
        outer=rng.choice((None,) * 7 + ("matrix", "n", "k")),
    )
    if (element == "int8" or element in OFFSET_BITS) and rng.random() < 0.3:
        is_dense = a in DENSE
        case = case.but(a=a if is_dense else "int8", a_quant=rng.choice(INT8_SCHEMES) if is_dense else None)
    if element in WITH_OWN_LOOPS and rng.random() < 0.3:
        return case.but(**WITH_OWN_LOOPS[element], zeros=False, a_quant=None, a_block=(case.a_block[0], -1))
    if element == "e2m1" and rng.random() < 0.5:
        return case.but(block=(16, 1), scale="e4m3")
    has_short_blocks = case.layout[1] == "S" and case.block[0] in (96, 1, 20) and case.block[1] in (1, 5)
    return case.but(block=(48 if case.block[0] == 96 else 16, case.block[1])) if has_short_blocks else case


def with_random_sizes(case, rng, largest):
    """N and K keep their remainders, on which the choice of kernel may depend."""
    _, n, k = case.shape
    m = round(largest[0] ** rng.random())
    n, k = n % 256 + 256 * rng.randrange(largest[1] // 256), k % 32 + 32 * rng.randrange(9, largest[2] // 32)
    groups = case.groups and tuple(rng.choice((0, 1, rng.randrange(m // 3 + 1))) for _ in range(3))
    return case.but(shape=(max(m, sum(groups or ())), n or 256, k), groups=groups)


def random_problems(seed, count, device, target, largest):
    """A config and `count` cases for it. Each pipeline that takes the format is as likely as the others."""
    rng = random.Random(seed)
    case = random_format(rng)
    n = rng.randrange(1, 256) * rng.choice((1, 8, 64))
    is_gated = case.activation in (*GATED, "clamped_swiglu")
    case = case.but(shape=(0, n * (1 + is_gated), rng.choice((0, 0, 0, 8, rng.randrange(32)))))
    kinds = ("random", *HARD_VALUES)
    cases = [with_random_sizes(case, rng, largest).but(values=kinds[(seed + at) % 4]) for at in range(count)]

    # A config must suit the layout of A, which for a single row or for tight columns depends on M.
    legal = set.intersection(
        *({str(plan.pipeline.config) for plan in plans_of(each, device, target)} for each in cases)
    )
    pipeline = rng.choice(sorted({config.split("_")[0] for config in legal}))
    return rng.choice(sorted(config for config in legal if config.startswith(pipeline))), cases


def plans_of(case, device, target):
    operands = build(case, device)
    out = Placed(case.out_shape, case.out_dtype, case.out_order, case.others, device).matrix
    return all_choices(describe(operands.a, operands.b, operands.offsets, **operands.options, out=out), target)
