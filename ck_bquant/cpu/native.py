"""The compiled CPU kernels."""

import importlib

native = importlib.import_module("ck_bquant._native").cpu

PANEL_N: int = native.PANEL_N
"""The columns of B that a kernel walks together."""
SEGMENT_K: int = native.SEGMENT_K
"""Scales can multiply partial sums if their blocks along K end on multiples of this."""


def instruction_sets() -> list[str]:
    """Those that this CPU supports, best first. Each name is a valid `config`."""
    return list(native.instruction_sets())
