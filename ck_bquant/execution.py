"""From a GEMM's arguments to its launch. Everything before the launch is memoized."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.autograd import forward_ad

from ck_bquant import adapters, dispatch, gradients
from ck_bquant.backends import Explanation, Runner, backend_for
from ck_bquant.dispatch import UNKEYABLE, layout_of, remember
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.problem import Problem
from ck_bquant.scheme import Scheme
from ck_bquant.steps import Chain
from ck_bquant.tensor import QuantTensor
from ck_bquant.tracing import refuse_derivatives
from ck_bquant.validation import Call, describe


def run(
    a: Any,
    b: Any,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    a_quant: Any,
    activation: str | None,
    out_quant: Any,
    out_dtype: torch.dtype | None,
    out: torch.Tensor | None,
    config: str | None,
) -> Any:
    if forward_ad._current_level >= 0:  # spares the usual call a function call
        refuse_derivatives(a, b, bias)
    key: Hashable
    try:
        key = (
            a.description if type(a) is QuantTensor else layout_of(a),
            b.description,
            None if offsets is None else layout_of(offsets),
            None if bias is None else layout_of(bias),
            None if out is None else layout_of(out),
            a_quant,
            activation,
            out_quant,
            out_dtype,
            config,
        )
        found = dispatch.memo.get(key)
    except UNKEYABLE:
        key = found = None  # an operand to adapt, or bad input, which describe() names
    if found is None:
        options = (a_quant, activation, out_quant, out_dtype)
        if adapter := adapters.adapter_for(a, b, offsets, a_quant):
            return adapter(run, a, b, offsets, bias, *options, out, config)
        found = remember(key, _prepare(describe(a, b, offsets, bias, *options, out, config), config))
    call, runner, new_out = found

    if torch.is_grad_enabled() and not out_quant and (_needs_grad(a) or _needs_grad(bias)):
        if out is not None:
            raise ValueError("out was given while a or bias requires grad; expected None, or torch.no_grad()")
        return gradients.differentiable_gemm(run, call.problem, a, b, offsets, bias, config)

    if call.copies_a:
        a = a.contiguous()
    if out_quant:
        return adapters.with_batch_axis(runner(a, b, bias, offsets, None), call.out_shape)
    if out is None:
        out = new_out()
    elif call.copies_out or _overlaps(out, (a, b, bias, offsets)):
        return out.copy_(run(a, b, offsets, bias, a_quant, activation, None, out.dtype, None, config))
    else:
        torch.autograd.graph.increment_version(out)  # so that autograd sees the kernel's write
    return runner(a, b, bias, offsets, out)


def run_with_input_scale(
    a: Any, scale: torch.Tensor, scheme: Scheme, b: QuantTensor, bias: Any, out_dtype: torch.dtype | None
) -> torch.Tensor | None:
    """The product with `a` quantized by one given scale. None unless two kernels do it all, and no gradient is due."""
    if forward_ad._current_level >= 0:
        refuse_derivatives(a, bias)
    if torch.is_grad_enabled() and (_needs_grad(a) or _needs_grad(bias)):
        return None
    try:
        layouts = layout_of(a), layout_of(scale), None if bias is None else layout_of(bias)
        key = (layouts, b.description, scheme, out_dtype)
        found = dispatch.memo.get(key)
    except UNKEYABLE:
        return None
    if found is None:
        found = remember(key, _prepare_with_input_scale(a, scale, scheme, b, bias, out_dtype))
    if not found:
        return None
    encode, runner, new_out = found
    return runner(encode(a, scale), b, bias, None, new_out())  # type: ignore[no-any-return]


def explain(a: Any, b: Any, offsets: torch.Tensor | None, **options: Any) -> Explanation:
    if adapters.adapter_for(a, b, offsets, options.get("a_quant")):
        problem = adapters.adapted_problem(a, b, offsets, options)
    else:
        problem = describe(a, b, offsets, **options).problem
    backend = backend_for(problem.device)
    if _is_empty(problem):
        return Explanation("empty", "none", "a size is 0, so there is nothing to multiply")
    return backend.explain(problem, options.get("config"))


def _needs_grad(operand: object) -> bool:
    return getattr(operand, "requires_grad", False)


def _prepare(call: Call, config: str | None) -> tuple[Call, Runner, Callable[[], torch.Tensor]]:
    problem = call.problem
    backend = backend_for(problem.device)
    if _is_empty(problem):
        runner = Chain(problem).without_out_quant().without_activation().around(_fill_with_bias)
    else:
        runner = backend.prepare(problem, config)
    return call, runner, _allocator(call)


def _allocator(call: Call) -> Callable[[], torch.Tensor]:
    """torch parses bare sizes faster than a tuple, and faster still with no dtype or device beside them."""
    like = torch.empty(0, dtype=call.problem.out.dtype, device=call.problem.device)
    return partial(like.new_empty, *call.out_shape)


def _prepare_with_input_scale(
    a: Any, scale: torch.Tensor, scheme: Scheme, b: QuantTensor, bias: Any, out_dtype: torch.dtype | None
) -> tuple[Any, ...]:
    """The quantizer, the runner and the output's allocator; or nothing."""
    is_plain = isinstance(a, torch.Tensor) and a.dtype in ACTIVATION_DTYPES and a.shape[-1:] == b.shape[:1]
    if not is_plain or (scale.dtype, scale.shape, scale.device) != (torch.float32, (), a.device):
        return ()
    call = describe(a, b, None, bias, out_dtype=out_dtype)
    problem, shape = call.problem, (call.problem.m, call.problem.k)
    kernels = None if call.copies_a or _is_empty(problem) else dispatch.kernels_for(problem.device, shape)
    if not (encode := kernels and kernels.with_one_scale(shape, problem.a_data, scheme)):
        return ()
    runner = backend_for(problem.device).prepare(replace(problem, a=encode(a, scale).description), None)
    return encode, runner, _allocator(call)


def _is_empty(problem: Problem) -> bool:
    return 0 in (problem.m, *problem.b.shape)


def _fill_with_bias(a: Any, b: QuantTensor, bias: Any, offsets: Any, out: torch.Tensor) -> torch.Tensor:
    if bias is None:
        return out.zero_()
    if offsets is None:
        return out.copy_(bias)
    with_zero_row = torch.nn.functional.pad(bias.expand(len(offsets), b.shape[-1]), (0, 0, 0, 1))
    return out.copy_(with_zero_row[gradients.group_of_each_row(offsets, len(out))])


def _overlaps(out: torch.Tensor, operands: tuple[Any, ...]) -> bool:
    for operand in operands:
        for source in (operand.data, operand.scales, operand.zeros) if type(operand) is QuantTensor else (operand,):
            if source is None or out.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
                continue
            if out.data_ptr() < _end_address(source) and source.data_ptr() < _end_address(out):
                return True
    return False


def _end_address(tensor: torch.Tensor) -> int:
    last = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
