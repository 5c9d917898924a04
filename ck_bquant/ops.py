"""gemm, linear and explain. Everything before the launch is memoized."""

from collections.abc import Hashable
from typing import Any

import torch

from ck_bquant.backends import Explanation, Runner, backend_for
from ck_bquant.problem import ALIGNMENT
from ck_bquant.tensor import QuantTensor
from ck_bquant.validation import Call, describe

_MAX_PREPARED = 1 << 15
_prepared: dict[Hashable, tuple[Call, Runner]] = {}


def gemm(
    a: torch.Tensor,
    b: QuantTensor,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    config: str | None = None,
) -> torch.Tensor:
    """a @ b + bias, summed in fp32.

    Args:
        a: [..., K] in bf16, fp16 or fp32, with any strides.
        b: A quantized [K, N] matrix on the same device.
        bias: [N] in bf16, fp16 or fp32.
        out_dtype: Defaults to the dtype of `out`, else to that of `a`.
        out: [..., N] with any strides, to hold the result.
        config: Overrides the planner's choice; `explain` shows the form.
    """
    try:
        key = (_signature(a), b.description, _signature(bias), out_dtype, _signature(out), config)
        call, run = _prepared[key]
    except KeyError:
        call, run = _prepare(key, describe(a, b, bias, out_dtype, out, config), config)
    except (AttributeError, TypeError, RuntimeError):
        describe(a, b, bias, out_dtype, out, config)  # raises an error that names the argument
        raise

    if torch.is_grad_enabled() and (a.requires_grad or (bias is not None and bias.requires_grad)):
        if out is not None:
            raise ValueError("out was given while a or bias requires grad; expected None, or torch.no_grad()")
        return _DifferentiableGemm.apply(a, b, bias, out_dtype, config)  # type: ignore[no-any-return, no-untyped-call]

    if call.copies_a:
        a = a.contiguous()
    if out is None:
        out = a.new_empty(call.out_shape, dtype=out_dtype)
    elif call.copies_out or any(_overlap(out, source) for source in (a, bias, b.data, b.scales, b.zeros)):
        return out.copy_(gemm(a, b, bias=bias, out_dtype=out.dtype, config=config))
    run(a, b, bias, out)
    return out


def linear(x: torch.Tensor, w: QuantTensor, bias: torch.Tensor | None = None, **options: Any) -> torch.Tensor:
    """x @ w.T + bias for a quantized [N, K] weight. Takes the options of `gemm`."""
    if not isinstance(w, QuantTensor):
        raise TypeError(f"w is a {type(w).__name__}; expected a QuantTensor (see quantize)")
    return gemm(x, w.mT, bias=bias, **options)


def explain(
    a: torch.Tensor,
    b: QuantTensor,
    *,
    bias: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: torch.Tensor | None = None,
    config: str | None = None,
) -> Explanation:
    """The pipeline and config that `gemm` would run for these arguments, and why."""
    problem = describe(a, b, bias, out_dtype, out, config).problem
    backend = backend_for(problem.device)
    if 0 in (problem.m, problem.n, problem.k):
        return Explanation("empty", "none", "M, N or K is 0, so there is nothing to multiply")
    return backend.explain(problem, config)


class _DifferentiableGemm(torch.autograd.Function):
    """Gradients for `a` and `bias`; the quantized operand is frozen."""

    @staticmethod
    def forward(
        ctx: Any,
        a: torch.Tensor,
        b: QuantTensor,
        bias: torch.Tensor | None,
        out_dtype: torch.dtype | None,
        config: str | None,
    ) -> torch.Tensor:
        ctx.b, ctx.a_dtype = b, a.dtype
        return gemm(a, b, bias=bias, out_dtype=out_dtype, config=config)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grad_a = gemm(grad, ctx.b.mT, out_dtype=ctx.a_dtype) if ctx.needs_input_grad[0] else None
        grad_bias = grad.float().sum_to_size(grad.shape[-1]) if ctx.needs_input_grad[2] else None
        return grad_a, None, grad_bias, None, None


def _signature(tensor: torch.Tensor | None) -> Hashable:
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % ALIGNMENT


def _prepare(key: Hashable, call: Call, config: str | None) -> tuple[Call, Runner]:
    problem = call.problem
    backend = backend_for(problem.device)
    run = _fill_with_bias if 0 in (problem.m, problem.n, problem.k) else backend.prepare(problem, config)
    if len(_prepared) >= _MAX_PREPARED:
        _prepared.clear()
    _prepared[key] = call, run
    return call, run


def _fill_with_bias(a: torch.Tensor, b: QuantTensor, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    if bias is None:
        out.zero_()
    else:
        out.copy_(bias)


def _overlap(out: torch.Tensor, source: torch.Tensor | None) -> bool:
    if source is None or out.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
        return False
    return out.data_ptr() < _end_address(source) and source.data_ptr() < _end_address(out)


def _end_address(tensor: torch.Tensor) -> int:
    last = sum(stride * (size - 1) for stride, size in zip(tensor.stride(), tensor.shape, strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()
