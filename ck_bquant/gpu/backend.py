"""The Backend for any machine that runs our GPU kernels. What has no kernel falls to the torch ops of its base."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, cast

import torch

from ck_bquant.formats import Element
from ck_bquant.formats.activations import Activation
from ck_bquant.formats.descriptions import Array, Quantized
from ck_bquant.formats.packing import Shuffle
from ck_bquant.gpu.gemm.dequantize import append_dequantize, append_look_up
from ck_bquant.gpu.gemm.finish import append_finish
from ck_bquant.gpu.gemm.gathering import append_gathering
from ck_bquant.gpu.gemm.operands import FINE_BLOCK_K, TUNED_BLOCK_K
from ck_bquant.gpu.gemm.pair_scales import append_with_split_scales, append_with_windowed_scales
from ck_bquant.gpu.gemm.planner import choose, distinct_sizes
from ck_bquant.gpu.gemm.shuffle import FragmentShuffle
from ck_bquant.gpu.jit.launch import Instance, Launch
from ck_bquant.gpu.jit.machine import Machine
from ck_bquant.gpu.moe.layer import append_layer, distinct_calls
from ck_bquant.gpu.quant.activations import append_activate, append_activate_into
from ck_bquant.gpu.quant.kernels import QuantKernels
from ck_bquant.plan.backend import Backend, Multiply, contiguous
from ck_bquant.plan.experts import Experts
from ck_bquant.plan.launches import Buffer, Explanation, KernelLaunch, Plan
from ck_bquant.plan.operands import MOE_INPUTS, GemmOperands, MoeOperands
from ck_bquant.plan.problem import Problem
from ck_bquant.plan.quantize_config import QuantizeConfig
from ck_bquant.plan.runner import Places
from ck_bquant.plan.steps import Chain, Kind, Step
from ck_bquant.scheme import Scheme


class GpuBackend(Backend):
    compiles = True

    def __init__(self, device: torch.device, machine: Machine) -> None:
        super().__init__(device)
        self.machine, self.target = machine, machine.target

    def choose_shuffle(self, element: Element, block: tuple[int, int]) -> Shuffle | None:
        # Shuffled codes are fast along one axis only. Where the block would let either axis be K, they stay plain,
        # which the tuned pipelines read both ways; bytes are as fast plain as they would be shuffled.
        # Squeezed codes are fast only when shuffled.
        tuned_along = [size == -1 or size % TUNED_BLOCK_K == 0 for size in block]
        has_steps = block[1] % FINE_BLOCK_K == 0 and block[0] % FINE_BLOCK_K != 0 and not tuned_along[0]
        shuffles = has_steps or (tuned_along[1] and (element.is_squeezed or not tuned_along[0]))
        return FragmentShuffle(element.storage) if element.shares_bytes and shuffles else None

    def bind(self, launches: Sequence[KernelLaunch], places: Places) -> Callable[..., None]:
        return self.machine.bind(cast(Sequence[Launch], launches), places)

    def load(self, plans: Iterable[Plan], progress: Callable[[int, int], object] | None = None) -> None:
        instances = instances_of(plans)
        with ThreadPoolExecutor() as pool:
            for count, _ in enumerate(pool.map(self.machine.load, instances), 1):
                if progress:
                    progress(count, len(instances))

    def gemm_plans_up_to(self, problem: Problem, max_m: int) -> Iterable[Plan]:
        return (self.gemm_plan(problem.with_rows(m)) for m in distinct_sizes(problem, self.target, max_m))

    def gemm_in_order(
        self, plan: Plan, problem: Problem, operands: GemmOperands, order: Buffer[Array], scales: Buffer[Array] | None
    ) -> Buffer[Any]:
        if problem.m == 1 and not (scales or problem.is_empty):
            choice = choose(problem, self.target, reads_tables=plan.reads_tables)
            if out := append_gathering(plan, choice, operands, order):
                plan.is_tuned |= choice.is_tuned
                return out
        return super().gemm_in_order(plan, problem, operands, order, scales)

    def ordered_plans_up_to(self, problem: Problem, scale: Array | None, max_m: int) -> Iterable[Plan]:
        order, scales = (
            Buffer("order", Array.row_major((problem.k,), torch.int32)),
            Buffer("scale", scale) if scale else None,
        )
        for m in distinct_sizes(Chain(problem).with_quantized_a().problem if scale else problem, self.target, max_m):
            plan, sized = Plan(()), problem.with_rows(m)
            self.gemm_in_order(plan, sized, GemmOperands.given(sized), order, scales)
            self.gather(plan, GemmOperands.given(sized).a, order)  # a compiled graph gathers apart
            yield plan

    def moe_plans_up_to(self, experts: Experts, dtype: torch.dtype, top_k: int, max_tokens: int) -> Iterable[Plan]:
        calls = distinct_calls(experts, dtype, top_k, max_tokens, self.target)
        return (self.planned(MOE_INPUTS, partial(self.moe, experts=experts, operands=each)) for each in calls)

    def quantize(
        self,
        plan: Plan,
        x: Buffer[Array],
        scheme: Scheme,
        config: QuantizeConfig | None = None,
        scales: Buffer[Array] | None = None,
        offsets: Buffer[Array] | None = None,
    ) -> Buffer[Quantized]:
        arguments = (x, scheme, config, scales, offsets)
        return self._kernels(plan).quantize(*arguments) or super().quantize(plan, *arguments)

    def gather(
        self,
        plan: Plan,
        x: Buffer[Array],
        order: Buffer[Array],
        scheme: Scheme | None = None,
        dtype: torch.dtype | None = None,
    ) -> Buffer[Any]:
        return self._kernels(plan).gather(x, order, scheme, dtype) or super().gather(plan, x, order, scheme, dtype)

    def scatter(self, plan: Plan, x: Buffer[Array], order: Buffer[Array]) -> Buffer[Array]:
        return self._kernels(plan).scatter(x, order) or super().scatter(plan, x, order)

    def activate(
        self, plan: Plan, sums: Buffer[Array], activation: Activation, grad: Buffer[Array] | None, dtype: torch.dtype
    ) -> Buffer[Array] | None:
        return append_activate(plan, sums, activation, grad, dtype)

    def activate_into(self, plan: Plan, problem: Problem, sums: Buffer[Array], out: Buffer[Array]) -> None:
        if not append_activate_into(plan, problem, sums, out):
            super().activate_into(plan, problem, sums, out)

    def quantize_both(
        self, plan: Plan, x: Buffer[Array], scheme: Scheme, config: QuantizeConfig, offsets: Buffer[Array] | None
    ) -> Sequence[Buffer[Quantized]]:
        arguments = (x, scheme, config, offsets)
        return self._kernels(plan).quantize_both(*arguments) or super().quantize_both(plan, *arguments)

    def rms_norm(
        self,
        plan: Plan,
        x: Buffer[Array],
        weight: Buffer[Array],
        residual: Buffer[Array] | None,
        scheme: Scheme | None,
        eps: float,
        config: QuantizeConfig,
    ) -> tuple[Buffer[Any], Buffer[Array]]:
        if results := self._kernels(plan).rms_norm(x, weight, residual, scheme, eps, config):
            return results
        if scheme is None:
            return super().rms_norm(plan, x, weight, residual, None, eps, config)
        normed, total = self.rms_norm(plan, x, weight, residual, None, eps, config)
        return self.quantize(plan, normed, scheme, config), total

    def dequantize(self, plan: Plan, x: Buffer[Quantized], dtype: torch.dtype, *, row_major: bool) -> Buffer[Array]:
        values = self._kernels(plan).dequantize(x, dtype) or append_dequantize(plan, x, dtype)
        if values is None:
            return super().dequantize(plan, x, dtype, row_major=row_major)
        return contiguous(plan, values) if row_major else values

    def look_up(self, plan: Plan, x: Buffer[Quantized], ids: Buffer[Array], dtype: torch.dtype) -> Buffer[Array] | None:
        return append_look_up(plan, x, ids, dtype)

    def round_trip(self, plan: Plan, x: Buffer[Array], scheme: Scheme, dtype: torch.dtype) -> Buffer[Array]:
        return self._kernels(plan).round_trip(x, scheme, dtype) or super().round_trip(plan, x, scheme, dtype)

    def align_rows(self, plan: Plan, x: Buffer[Any], holds: Array | Quantized) -> Buffer[Any]:
        copy = self._kernels(plan).align_rows(x, holds) if isinstance(holds, Array) else None
        return copy or super().align_rows(plan, x, holds)

    def scale_columns(self, plan: Plan, x: Buffer[Array], b: Buffer[Quantized], dtype: torch.dtype) -> Buffer[Array]:
        return self._kernels(plan).scale_columns(x, b, dtype) or super().scale_columns(plan, x, b, dtype)

    def split_rows(self, plan: Plan, x: Buffer[Array], holds: Array) -> Buffer[Array]:
        return self._kernels(plan).split_rows(x, holds)

    def finish(self, plan: Plan, problem: Problem, operands: GemmOperands, sums: Buffer[Array]) -> Buffer[Any]:
        return append_finish(plan, problem, operands, sums, self.target)

    def rescaled(self, plan: Plan, step: Step, operands: GemmOperands, multiply: Multiply) -> Buffer[Any]:
        if step.kind is Kind.split_scales:
            return append_with_split_scales(plan, step, operands, multiply)
        return append_with_windowed_scales(plan, step, operands, multiply, self.target)

    def cast(self, plan: Plan, x: Buffer[Array], dtype: torch.dtype, rule: str) -> Buffer[Array]:
        return self._kernels(plan).cast(x, dtype, rule)

    def moe(self, plan: Plan, experts: Experts, operands: MoeOperands) -> Buffer[Array]:
        return append_layer(plan, experts, operands, self.target, self) or super().moe(plan, experts, operands)

    def _product(self, plan: Plan, problem: Problem, config: str | None) -> tuple[Chain, Multiply]:
        choice = choose(problem, self.target, config, reads_tables=plan.reads_tables)
        chosen = choice.pipeline.config
        plan.explanations.append(Explanation(chosen.pipeline, str(chosen), choice.reason))
        plan.is_tuned |= choice.is_tuned
        return choice.chain, partial(choice.pipeline.append, choice.chain)

    def _kernels(self, plan: Plan) -> QuantKernels:
        return QuantKernels(plan, self.device, self.target)


def instances_of(plans: Iterable[Plan]) -> list[Instance]:
    """Each once."""
    return list(dict.fromkeys(cast(Launch, launch).instance for plan in plans for launch in plan.kernels))
