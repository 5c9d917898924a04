"""The launches of include/ck_bquant/quant/quantize_rows.hpp. `out_type` is the element, or the dtype of its values."""

from ck_bquant.gpu.cxx_types import scheme_type
from ck_bquant.gpu.jit.launch import Launch
from ck_bquant.gpu.quant.first_pass import append_first_pass
from ck_bquant.gpu.quant.launches import Job, flags_of
from ck_bquant.gpu.target import Target
from ck_bquant.plan.launches import Plan
from ck_bquant.scheme import Scheme

_HEADER = "quantize_rows"


def append_rows(plan: Plan, job: Job, scheme: Scheme, out_type: str, target: Target, first: Job | None = None) -> None:
    """Where no tile holds a whole block, a `first` pass measures them, by default as `job` reads them."""
    rows, columns = scheme.static_block
    takes_two_passes = columns == -1 and (rows != 1 or job.row_tiles[1] > 1)
    if takes_two_passes:
        job = append_first_pass(plan, first or job, job, scheme, target)
    plan.launches.append(_quantizing(job, scheme, out_type, is_second_pass=takes_two_passes))


def in_one_pass(job: Job, scheme: Scheme | None, out_type: str | None) -> Launch:
    """For tiles that hold whole blocks. Without a scheme, the values are stored as they are."""
    if not (scheme and out_type):
        return job.over_rows(_HEADER, f"StoreRows<{job.source}>")
    return _quantizing(job, scheme, out_type, is_second_pass=False)


def _quantizing(job: Job, scheme: Scheme, out_type: str, *, is_second_pass: bool) -> Launch:
    if scheme.has_whole_scales:
        step = f"QuantizeWithWholeScales<{job.source}, {scheme_type(scheme)}, {out_type}, {flags_of(is_second_pass)}>"
        return job.over_rows("whole_scaled", step)
    flags = flags_of(is_second_pass, "given_scales" in job.operands)
    types = f"{job.source}, {scheme_type(scheme)}, {scheme.block[0]}, {out_type}, {flags}"
    return job.over_rows(_HEADER, f"QuantizeRows<{types}>")
