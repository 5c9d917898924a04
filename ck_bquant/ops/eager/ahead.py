"""Compiles a GEMM for every M as soon as it is first called, for a server that must not compile later."""

from ck_bquant.ops.backends import backend_for
from ck_bquant.plan.problem import Problem

_max_rows = 0
_prepared: set[Problem] = set()


def keep_ahead(max_rows: int) -> None:
    """For this process. Unlike `warm`, it reaches the GEMMs that a compiler has made out of a model's layers."""
    global _max_rows
    _max_rows = max_rows


def prepare_other_sizes(problem: Problem) -> None:
    if _max_rows and not problem.offsets and (any_size := problem.with_rows(1)) not in _prepared:
        backend = backend_for(problem.device)
        backend.load(backend.gemm_plans_up_to(problem, _max_rows))
        _prepared.add(any_size)
