"""Which GEMMs multiply an int8 A on integer instructions."""

import math

from ck_bquant.cpu.native import SHORTEST_RUN_K, TILE_K, instruction_sets
from ck_bquant.formats import ELEMENTS
from ck_bquant.formats.descriptions import Quantized
from ck_bquant.plan.problem import Problem

INT8 = ELEMENTS["int8"]


def integer_set(name: str | None = None) -> str | None:
    """The instruction set that has the integer kernels for a config's, or for the default one."""
    supported = instruction_sets()
    within = supported[supported.index(name) if name else 0 :]
    return next((each for each in within if each in ("avx512_vnni", "avx512", "avx2")), None)


def run_k(problem: Problem) -> int:
    """How many products along K are summed as integers, between two changes of a scale. 0 if that is too few to pay."""
    a, b = problem.a, problem.b
    if not isinstance(a, Quantized) or a.element != INT8 or not b.element.is_integer:
        return 0
    if a.shuffle or a.outer_scales or a.block[0] not in (1, -1):
        return 0
    run = math.gcd(TILE_K, *(size for size in (a.block[1], b.block[0]) if 0 < size < problem.k))
    return run if run >= SHORTEST_RUN_K else 0
