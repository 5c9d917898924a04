"""The compiled CPU kernels."""

from ck_bquant.base.native import extension

native = extension.cpu

PANEL_N: int = native.PANEL_N
"""The columns of B that a kernel walks together."""
SEGMENT_K: int = native.SEGMENT_K
"""Scales can multiply partial sums if their blocks along K end on multiples of this."""
TILE_K: int = native.TILE_K
SHORTEST_RUN_K: int = native.SHORTEST_RUN_K
"""The fewest products that are summed as integers."""


def instruction_sets() -> list[str]:
    """Those that this CPU supports, best first. Each name is a valid `config`."""
    return list(native.instruction_sets())
