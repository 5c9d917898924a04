"""Compiles an operator for every number of rows at its first call, for a server that must not compile later."""

from collections.abc import Callable, Hashable, Iterable

from ck_bquant.plan.backend import Backend
from ck_bquant.plan.launches import Plan

_max_rows = 0
_prepared: set[Hashable] = set()


def keep_ahead(max_rows: int) -> None:
    """For this process. Unlike `warm`, it reaches the GEMMs and norms that a compiler has put into a model."""
    global _max_rows
    _max_rows = max_rows


def prepare_other_sizes(backend: Backend, key: Hashable, plans_up_to: Callable[[int], Iterable[Plan]]) -> None:
    """`key` is the same for calls that differ only in their rows."""
    if _max_rows and (backend.device, key) not in _prepared:
        backend.load(plans_up_to(_max_rows))
        _prepared.add((backend.device, key))
