"""The CPU back end: vector kernels on torch's threads."""

import functools
from collections.abc import Callable

import torch

from ck_bquant.backends import Explanation, Runner
from ck_bquant.cpu.config import tuned_config
from ck_bquant.cpu.groups import one_group, run_each_group
from ck_bquant.cpu.native import PANEL_N, instruction_sets, native
from ck_bquant.cpu.plan import make_plan
from ck_bquant.cpu.shuffle import PanelShuffle
from ck_bquant.cpu.threads import can_borrow_openmp
from ck_bquant.formats import Element
from ck_bquant.packing import Shuffle
from ck_bquant.problem import Problem
from ck_bquant.steps import Chain
from ck_bquant.tensor import QuantTensor

__all__ = ["choose_shuffle", "explain", "instruction_sets", "lowered", "prepare", "warm"]


def choose_shuffle(element: Element, block: tuple[int, int], device: torch.device) -> Shuffle | None:
    return PanelShuffle(element.bits)


def explain(problem: Problem, config: str | None) -> Explanation:
    chain, (config, origin) = lowered(problem), _chosen(problem, config, torch.get_num_threads())
    plan = make_plan(one_group(chain.problem, chain.problem.m), config, torch.get_num_threads())
    reasons = (
        origin,
        "bf16 dot products" if plan.instruction_set == "avx512_bf16" else "fp32 products",
        "codes stream as stored" if plan.layout == "panels" else "codes are reordered tile by tile",
        f"scales multiply the {'weights' if plan.folds_scales else 'partial sums'}",
        f"tasks of {plan.task_rows} x {plan.task_panels * PANEL_N} on {plan.threads} thread(s)",
        *chain.words(),
    )
    return Explanation("cpu", config or plan.instruction_set, "; ".join(reasons))


def prepare(problem: Problem, config: str | None) -> Runner:
    chain = lowered(problem)

    def prepare_dense(dense: Problem) -> Runner:
        return _prepare_kernel(dense, lambda threads: _chosen(problem, config, threads)[0])

    left = chain.problem
    return chain.around(run_each_group(left, prepare_dense) if left.offsets else prepare_dense(left))


def warm(problem: Problem, max_m: int) -> None:
    """The kernels are built ahead."""


def _chosen(problem: Problem, config: str | None, threads: int) -> tuple[str | None, str]:
    """The config to run, and where it comes from."""
    if config is not None:
        return config, "as config asked"
    return tuned_config(problem, threads) or (None, "untuned: the best instruction set of this CPU")


def lowered(problem: Problem) -> Chain:
    """The kernels multiply dense A and add a bias; the rest runs around them."""
    return Chain(problem).without_out_quant().without_activation().with_dense_a()


def _prepare_kernel(problem: Problem, config_for: Callable[[int], str | None]) -> Runner:
    @functools.cache
    def kernel_for(available_threads: int) -> tuple[Callable[..., None], int]:
        plan = make_plan(problem, config_for(available_threads), available_threads)
        return native.Kernel(plan).run, plan.threads

    def run(
        a: torch.Tensor, b: QuantTensor, bias: torch.Tensor | None, offsets: None, out: torch.Tensor
    ) -> torch.Tensor:
        kernel, threads = kernel_for(torch.get_num_threads())
        kernel(
            a.data_ptr(),
            b.data.data_ptr(),
            b.scales.data_ptr(),
            0 if b.zeros is None else b.zeros.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            threads,
            can_borrow_openmp(),
        )
        return out

    kernel_for(torch.get_num_threads())  # a config that cannot run fails here
    return run
