"""Decides where a layer's activations are quantized, and binds its four launches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ck_bquant.backends import Runner, backend_for
from ck_bquant.gpu.backend import Machine
from ck_bquant.gpu.moe.launches import Routing
from ck_bquant.gpu.outputs import QuantizedOutput
from ck_bquant.gpu.planner import Plan, bucket_of, plan
from ck_bquant.gpu.quant.kernels import has_row_quantizer
from ck_bquant.gpu.target import Target
from ck_bquant.moe_problem import Experts
from ck_bquant.problem import Problem, Quantized, Strided
from ck_bquant.tensor import QuantTensor


@dataclass(frozen=True)
class FusedLayer:
    problems: tuple[Problem, Problem]
    dispatch: Callable[[torch.Tensor, torch.Tensor], tuple[Any, torch.Tensor, torch.Tensor]]
    """From x and the ids to the sorted rows, each slot's row, and the offsets."""
    gate_up: Callable[..., Any]
    down: Callable[..., Any]
    combine: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

    def __call__(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor,
        gate_up: QuantTensor,
        down: QuantTensor,
        gate_up_bias: torch.Tensor | None,
        down_bias: torch.Tensor | None,
    ) -> torch.Tensor:
        rows, positions, offsets = self.dispatch(x, ids)
        rows = self.gate_up(rows, gate_up, gate_up_bias, offsets)
        rows = self.down(rows, down, down_bias, offsets)
        return self.combine(rows, positions, weights)


def prepare_layer(
    machine: Machine, experts: Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> FusedLayer | None:
    """For checked matrices that are not empty. None if the kernels do not serve them."""
    device, scheme = experts.device, experts.a_quant
    target, routing = machine.target(device), Routing(len(ids), ids.shape[1], experts.count, experts.hidden)
    # Which rows share the scale of a taller block depends on their order, which the kernel does not fix.
    if experts.intermediate == 0 or (scheme and scheme.block[0] > 1):
        return None
    scheme = scheme if scheme and has_row_quantizer(scheme) else None
    if routing.dispatch_policy(Strided.of(x), scheme, target.multiprocessors) is None:
        return None

    first, second = experts.gemms(ids.numel(), x.dtype)
    if scheme:
        first = _with_a_as_its_kernel_takes_it(first, target)
        fused = replace(first, out_quant=scheme), _with_quantized_a(second)
        # A GEMM for few rows cannot quantize its output, but the next can do that as it loads.
        first, second = min(fused, (first, second), key=lambda pair: sum(_plan(p, target).estimate_us for p in pair))

    dispatch = routing.dispatch(Strided.of(x), ids.dtype, scheme, first.a, target.multiprocessors)
    combine = routing.combine(second.out, Strided.of(weights), x.dtype)
    return FusedLayer(
        (first, second),
        _dispatcher(machine.bind(dispatch, device), experts, first),
        _multiplier(first),
        _multiplier(second),
        _combiner(machine.bind(combine, device), tuple(x.shape), x.dtype),
    )


def _plan(problem: Problem, target: Target) -> Plan:
    """The same for a whole range of sizes, so that they share their kernels."""
    m, a = bucket_of(problem.m), problem.a
    resized = replace(a, shape=(m, problem.k)) if isinstance(a, Quantized) else a
    return plan(replace(problem, m=m, a=resized), target, None)


def _with_quantized_a(problem: Problem) -> Problem:
    assert problem.a_quant
    a = Quantized.made_by(problem.a_quant, (problem.m, problem.k), problem.a_data.dtype, problem.device)
    return replace(problem, a=a, a_quant=None)


def _with_a_as_its_kernel_takes_it(problem: Problem, target: Target) -> Problem:
    """Quantized, or widened again where the GEMM would otherwise start by doing that."""
    quantized = _with_quantized_a(problem)
    taken = _plan(quantized, target).chain.problem.a
    return quantized if isinstance(taken, Quantized) else replace(quantized, a=Strided(taken.dtype, (problem.k, 1)))


def _dispatcher(start: Callable[..., None], experts: Experts, problem: Problem) -> Callable[..., Any]:
    shape, dtype, scheme = (problem.m, problem.k), problem.a_data.dtype, experts.a_quant
    output = QuantizedOutput(shape, scheme, problem.device) if scheme and isinstance(problem.a, Quantized) else None
    # The kernel leaves unused rows as they were, and a scale for the whole matrix must not see that.
    allocate = torch.Tensor.new_zeros if scheme and scheme.block[0] == -1 else torch.Tensor.new_empty
    slots, count = problem.m, experts.count

    def dispatch(x: torch.Tensor, ids: torch.Tensor) -> tuple[Any, torch.Tensor, torch.Tensor]:
        ids = ids.contiguous()
        positions, offsets = x.new_empty(slots, dtype=torch.int32), x.new_empty(count, dtype=torch.int32)
        rows: Any = output.allocate(x) if output else allocate(x, shape, dtype=dtype)
        outputs = (rows.data.data_ptr(), rows.scales.data_ptr()) if output else (rows.data_ptr(), 0)
        start(x.data_ptr(), ids.data_ptr(), positions.data_ptr(), offsets.data_ptr(), *outputs)
        return rows, positions, offsets

    return dispatch


def _multiplier(problem: Problem) -> Callable[..., Any]:
    run: Runner = backend_for(problem.device).prepare(problem, None)
    shape, dtype = (problem.m, problem.out_columns), problem.out.dtype
    if problem.out_quant:
        return lambda a, weight, bias, offsets: run(a, weight.mT, bias, offsets, None)
    return lambda a, weight, bias, offsets: run(a, weight.mT, bias, offsets, offsets.new_empty(shape, dtype=dtype))


def _combiner(start: Callable[..., None], shape: tuple[int, ...], dtype: torch.dtype) -> Callable[..., torch.Tensor]:
    def combine(rows: torch.Tensor, positions: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        out = rows.new_empty(shape, dtype=dtype)
        start(rows.data_ptr(), positions.data_ptr(), weights.data_ptr(), out.data_ptr())
        return out

    return combine
