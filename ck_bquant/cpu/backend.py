"""The Backend for the CPU. Its kernels multiply and add a bias, round to int8, and cast; torch ops do the rest."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ck_bquant.cpu.cast import cast_on_cpu
from ck_bquant.cpu.config import CpuConfig, tuned_config
from ck_bquant.cpu.groups import one_group, run_each_group
from ck_bquant.cpu.heap import note_plan
from ck_bquant.cpu.integers import integer_set, run_k
from ck_bquant.cpu.native import PANEL_N, native
from ck_bquant.cpu.quantize import int8_quantizer
from ck_bquant.cpu.shuffle import PanelShuffle
from ck_bquant.cpu.threads import can_borrow_openmp
from ck_bquant.cpu.tiling import tiling_of
from ck_bquant.formats import Element
from ck_bquant.formats.descriptions import Array, Quantized
from ck_bquant.formats.packing import Shuffle
from ck_bquant.plan.backend import Backend, Build, Multiply, output_of
from ck_bquant.plan.launches import Buffer, Explanation, Plan
from ck_bquant.plan.operands import GemmOperands
from ck_bquant.plan.problem import Problem
from ck_bquant.plan.quantize_config import QuantizeConfig
from ck_bquant.plan.runner import Runner
from ck_bquant.plan.steps import Chain
from ck_bquant.scheme import Scheme, described_under
from ck_bquant.tensor import QuantTensor


class CpuBackend(Backend):
    def choose_shuffle(self, element: Element, block: tuple[int, int]) -> Shuffle | None:
        return PanelShuffle.of(element)

    def runner(self, inputs: tuple[str, ...], build: Build) -> Runner:
        note_plan()
        return super().runner(inputs, build)

    def cast(self, plan: Plan, x: Buffer[Array], dtype: torch.dtype, rule: str) -> Buffer[Array]:
        convert = functools.partial(cast_on_cpu, dtype=dtype, rule=rule)
        return plan.compute("out", Array.row_major(x.holds.shape, dtype), convert, x)

    def quantize(
        self,
        plan: Plan,
        x: Buffer[Array],
        scheme: Scheme,
        config: QuantizeConfig | None = None,
        scales: Buffer[Array] | None = None,
        offsets: Buffer[Array] | None = None,
    ) -> Buffer[Quantized]:
        made = described_under(scheme, x.holds.shape, x.holds.dtype, self.device, scales.holds if scales else None)
        if offsets or not (quantizer := int8_quantizer(x.holds, made)):
            return Backend.quantize(self, plan, x, scheme, config, scales, offsets)
        out = plan.allocate("codes", made)
        plan.call(quantizer, x, scales, out)
        return out

    def _product(self, plan: Plan, problem: Problem, config: str | None) -> tuple[Chain, Multiply]:
        chain = lowered(problem, config)
        left = chain.problem
        plan.explanations.append(_explanation(chain, *_chosen(problem, config, torch.get_num_threads())))
        run = _dense_runner(one_group(left, 1), functools.cache(lambda threads: _chosen(problem, config, threads)[0]))

        def multiply(plan: Plan, operands: GemmOperands) -> Buffer[Any]:
            out = output_of(plan, left, operands)
            if left.offsets:
                plan.call(
                    functools.partial(run_each_group, run), operands.a, operands.b, operands.bias, operands.offsets, out
                )
            elif isinstance(left.a, Quantized):
                plan.call(
                    lambda a, *rest: run(left.m, a.data, a.scales, *rest), operands.a, operands.b, operands.bias, out
                )
            else:
                plan.call(functools.partial(run, left.m), operands.a, None, operands.b, operands.bias, out)
            return out

        return chain, multiply


def lowered(problem: Problem, config: str | None = None) -> Chain:
    chain = Chain(problem).without_out_quant().without_activation().without_outer_scales_along_k()
    quantized = chain.with_quantized_a()
    if run_k(quantized.problem) and integer_set(CpuConfig.parse(config).instruction_set):
        return quantized
    return chain.with_dense_a()


def _chosen(problem: Problem, config: str | None, threads: int) -> tuple[str | None, str]:
    """The config to run, and where it comes from."""
    if config is not None:
        return config, "as config asked"
    return tuned_config(problem, threads) or (None, "untuned: the best instruction set of this CPU")


def _explanation(chain: Chain, config: str | None, origin: str) -> Explanation:
    tiling = tiling_of(one_group(chain.problem, chain.problem.m), config, torch.get_num_threads())
    products = "bf16 dot products" if tiling.instruction_set == "avx512_bf16" else "fp32 products"
    reasons = (
        origin,
        f"int8 dot products on {tiling.instruction_set}" if tiling.run_k else products,
        "codes stream as stored" if tiling.layout == "panels" else "codes are reordered tile by tile",
        f"scales multiply the {'weights' if tiling.folds_scales else 'partial sums'}",
        f"tasks of {tiling.task_rows} x {tiling.task_panels * PANEL_N} on {tiling.threads} thread(s)",
        *chain.words(),
    )
    return Explanation("cpu", config or tiling.instruction_set, "; ".join(reasons))


def _dense_runner(one_row: Problem, config_for: Callable[[int], str | None]) -> Callable[..., None]:
    """The config depends on torch's count of threads, which may change between calls."""

    def run(
        rows: int,
        a: torch.Tensor,
        a_scales: torch.Tensor | None,
        b: QuantTensor,
        bias: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        available = torch.get_num_threads()
        kernel, threads = _kernel(one_row, rows, config_for(available), available)
        kernel(
            a.data_ptr(),
            0 if a_scales is None else a_scales.data_ptr(),
            b.data.data_ptr(),
            b.scales.data_ptr(),
            0 if b.zeros is None else b.zeros.data_ptr(),
            0 if b.outer_scales is None else b.outer_scales.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            threads,
            can_borrow_openmp(),
        )

    return run


@functools.lru_cache(maxsize=1 << 12)
def _kernel(one_row: Problem, rows: int, config: str | None, threads: int) -> tuple[Callable[..., None], int]:
    tiling = tiling_of(one_row.with_rows(rows), config, threads)
    return native.Kernel(tiling).run, tiling.threads
