"""Decides where a layer's activations are quantized, and binds its launches."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from ck_bquant.backends import backend_for
from ck_bquant.gpu.backend import Machine
from ck_bquant.gpu.moe.launches import Routing
from ck_bquant.gpu.moe.slots import SlotLayer, Slots, slot_launches
from ck_bquant.gpu.outputs import QuantizedOutput
from ck_bquant.gpu.planner import Plan, bucket_of, plan
from ck_bquant.gpu.quant.kernels import has_row_quantizer
from ck_bquant.gpu.target import Target
from ck_bquant.moe_problem import ID_DTYPES, Experts, inner_dtype
from ck_bquant.problem import Problem, Quantized, Strided
from ck_bquant.scheme import Scheme


@dataclass(frozen=True)
class FusedLayer:
    dispatch: Callable[[torch.Tensor, torch.Tensor], tuple[Any, torch.Tensor, torch.Tensor]]
    """From x and the ids to the sorted rows, each slot's row, and the offsets."""
    gate_up: Callable[..., Any]
    down: Callable[..., Any]
    combine: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *parameters: Any) -> torch.Tensor:
        gate_up, down, gate_up_bias, down_bias = parameters
        rows, positions, offsets = self.dispatch(x, ids)
        rows = self.gate_up(rows, gate_up, gate_up_bias, offsets)
        rows = self.down(rows, down, down_bias, offsets)
        return self.combine(rows, positions, weights)


def prepare_layer(
    machine: Machine, experts: Experts, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> FusedLayer | SlotLayer | None:
    """For checked matrices that are not empty. None if the kernels do not serve them."""
    device, layout = experts.device, Strided.of(x)
    target, routing = machine.target(device), Routing(len(ids), ids.shape[1], experts.count, experts.hidden)
    if not _is_served(experts, routing, layout, target):
        return None
    slots = Slots(routing.tokens, routing.top_k, Strided.of(ids), Strided.of(weights))
    if launches := slot_launches(experts, x.dtype, slots, target):
        gate_up, down = (machine.bind(launch, device) for launch in launches)
        copies_x = not (x.is_contiguous() and layout.aligned)
        return SlotLayer(gate_up, down, (ids.numel(), experts.intermediate), inner_dtype(x.dtype), copies_x)
    first, second = _gemms(experts, ids.numel(), x.dtype, target)
    dispatch = routing.dispatch(layout, ids.dtype, _dispatched_scheme(experts), first.a, target.multiprocessors)
    combine = routing.combine(second.out, Strided.of(weights), x.dtype)
    return FusedLayer(
        _dispatcher(machine.bind(dispatch, device), experts, first),
        _multiplier(first),
        _multiplier(second),
        _combiner(machine.bind(combine, device), tuple(x.shape), x.dtype),
    )


def warm_layer(machine: Machine, experts: Experts, dtype: torch.dtype, top_k: int, max_tokens: int) -> None:
    """Compiles what contiguous tokens need, with either type of id, and with weights in fp32 or in `dtype`."""
    device, x, max_rows = experts.device, Strided(dtype, (experts.hidden, 1)), max_tokens * top_k
    target, routing = machine.target(device), Routing(max_tokens, top_k, experts.count, experts.hidden)
    if 0 in (experts.hidden, experts.intermediate):
        return
    pairs, launches = {experts.gemms(1, dtype)}, []
    if _is_served(experts, routing, x, target):
        sizes = {bucket_of(tokens * top_k) for tokens in range(1, max_tokens + 1)}
        planned = (_gemms(experts, rows, dtype, target) for rows in sizes)
        pairs = {(first.with_rows(1), second.with_rows(1)) for first, second in planned}
        scheme, multiprocessors = _dispatched_scheme(experts), target.multiprocessors
        for (first, second), each in itertools.product(pairs, routing.distinct_calls(multiprocessors)):
            launches += [each.dispatch(x, ids, scheme, first.a, multiprocessors) for ids in ID_DTYPES]
            launches += [each.combine(second.out, Strided(kind, (top_k, 1)), dtype) for kind in (dtype, torch.float32)]
        for ids, weights in itertools.product(ID_DTYPES, (dtype, torch.float32)):
            one_token = Slots(1, top_k, Strided(ids, (top_k, 1)), Strided(weights, (top_k, 1)))
            launches += slot_launches(experts, dtype, one_token, target) or ()
    for problem in {problem for pair in pairs for problem in pair}:
        backend_for(device).warm(problem, max_rows)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda launch: machine.bind(launch, device), {each.instance: each for each in launches}.values()))


def _is_served(experts: Experts, routing: Routing, x: Strided, target: Target) -> bool:
    # Which rows share the scale of a taller block depends on their order, which the kernel does not fix.
    if experts.intermediate == 0 or (experts.a_quant and experts.a_quant.block[0] > 1):
        return False
    return routing.dispatch_policy(x, _dispatched_scheme(experts), target.multiprocessors) is not None


def _dispatched_scheme(experts: Experts) -> Scheme | None:
    """`a_quant`, if the dispatch kernel does it. Any other is left to the GEMMs."""
    return experts.a_quant if experts.a_quant and has_row_quantizer(experts.a_quant) else None


def _gemms(experts: Experts, rows: int, dtype: torch.dtype, target: Target) -> tuple[Problem, Problem]:
    first, second = experts.gemms(rows, dtype)
    if not (scheme := _dispatched_scheme(experts)):
        return first, second
    first = _with_a_as_its_kernel_takes_it(first, target)
    # A GEMM for few rows cannot quantize its output, but the next can do that as it loads.
    choices = (replace(first, out_quant=scheme), _with_quantized_a(second)), (first, second)
    return min(choices, key=lambda pair: sum(_plan(problem, target).estimate_us for problem in pair))


def _plan(problem: Problem, target: Target) -> Plan:
    """The same for a whole range of sizes, so that they share their kernels."""
    return plan(problem.with_rows(bucket_of(problem.m)), target, None)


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
    run = backend_for(problem.device).prepare(problem, None)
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
