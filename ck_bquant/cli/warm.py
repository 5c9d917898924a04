"""ck-bquant warm."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated

import torch
import typer
from rich.progress import track

from ck_bquant.base.files import cache_folder
from ck_bquant.cli import workloads
from ck_bquant.cli.common import DeviceOption, console, stderr
from ck_bquant.gpu.backend import GpuBackend, instances_of
from ck_bquant.gpu.jit.cache import entry_path
from ck_bquant.gpu.jit.driver import CudaMachine
from ck_bquant.gpu.jit.machine import Machine
from ck_bquant.gpu.target import Target
from ck_bquant.plan.launches import Plan
from ck_bquant.tuning.devices import device_named


def warm(
    files: workloads.ShapesArgument = None,
    model: workloads.ModelOption = None,
    tp: workloads.TpOption = 1,
    tokens: workloads.TokensOption = None,
    fused: workloads.FusedOption = False,
    vllm: workloads.VllmOption = False,
    scheme: workloads.SchemesOption = None,
    a_quant: workloads.AQuantsOption = None,
    dtype: workloads.DtypesOption = None,
    layout: workloads.LayoutsOption = None,
    every_m: Annotated[bool, typer.Option("--every-m", help="Also every smaller M of each shape.")] = False,
    arch: Annotated[str | None, typer.Option(help="Such as sm_90a. The GPU need not be present.")] = None,
    device: DeviceOption = "auto",
) -> None:
    """Compile the GPU kernels that these shapes will use, tuned or not, into the kernel cache."""
    from ck_bquant.tuning.operands import problem_of

    shapes = workloads.chosen_shapes(
        files, model, tp, tokens, fused, vllm, scheme=scheme, a_quant=a_quant, dtype=dtype, layout=layout
    )
    place = torch.device("cuda", 0) if arch else device_named(device)
    if place.type != "cuda":
        raise ValueError(
            "there is no GPU to compile for, and the CPU needs no compiling; expected --arch sm_90a or such"
        )
    target = Target.named(arch) if arch else CudaMachine.of(place).target
    if every_m:
        shapes = list({replace(shape, m=1): shape for shape in sorted(shapes, key=lambda each: each.m)}.values())

    backend = GpuBackend(place, Machine(target))
    plans: list[Plan] = []
    for shape in shapes:
        problem = problem_of(shape, backend)
        plans += backend.gemm_plans_up_to(problem, shape.m) if every_m else [backend.gemm_plan(problem)]
    instances = instances_of(plans)
    pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
    try:
        compiled = pool.map(backend.machine.load, instances)
        list(track(compiled, "compiling", total=len(instances), console=stderr, transient=True))
    finally:
        pool.shutdown(cancel_futures=True)
    if not all(entry_path(instance, target.build).exists() for instance in instances):
        raise OSError(f"cannot write to the kernel cache {cache_folder()}; expected CK_BQUANT_CACHE to be writable")
    console.print(f"{len(instances)} kernel(s) for {target.build} are in {cache_folder()}", soft_wrap=True)
