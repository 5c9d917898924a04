"""What the planner chooses for an H100. The tests of stored names reach it only through `planned`."""

import torch

import ck_bquant as ck
from ck_bquant.gpu.backend import GpuBackend
from ck_bquant.gpu.jit.machine import Machine
from ck_bquant.gpu.target import Target
from ck_bquant.tuning.operands import problem_of
from ck_bquant.tuning.shapes import Shape

_SCALE_WORDS = {torch.float32: "/fp32", torch.float8_e8m0fnu: "/e8m0"}


def planned(shape, config):
    """For the columns of a shapes file, and a config's name or None. The launch is that of the GEMM kernel."""
    h100 = GpuBackend(torch.device("cpu"), Machine(Target.named("sm_90a")))
    plan = h100.gemm_plan(problem_of(Shape(**shape), h100), config)
    (explanation,) = plan.explanations
    launch = next(each for each in plan.kernels if each.instance.name.startswith(explanation.pipeline))
    return {
        **vars(explanation),
        "blocks": launch.blocks,
        "threads": launch.instance.threads,
        "shared_bytes": launch.instance.shared_bytes,
    }


def shape_of_row(row):
    """The columns of a shapes file, from a tuned table's row for preshuffled weights."""
    weights, others = {}, {}
    for name, scheme in ck.SCHEMES.items():
        start = f"{scheme.element}/{scheme.block[0]}x{scheme.block[1]}".replace("-1", "all")
        weights.setdefault(start + "/zp" * scheme.zero_point + "/outer" * scheme.outer_scale, name)
        others.setdefault(start + _SCALE_WORDS.get(scheme.scale_dtype, ""), name)
    dtype, _, a_quant = row["a"].partition(">")
    first, *_, last = row["out"].split(">") * 2
    return {
        **{column: int(row[column]) for column in ("m", "n", "k", "groups")},
        "scheme": weights[row["b"]],
        "dtype": others.get(dtype, dtype),
        "a_quant": others[a_quant] if a_quant else "none",
        "activation": "none" if first in ("bf16", "fp16", "fp32") else first,
        "out_quant": others.get(last, "none"),
    }
