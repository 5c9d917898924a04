"""Restates GEMMs on other operands as ones that the back ends take: a matrix A and a QuantTensor B.

Each adapter takes execution.run and then that function's own arguments.
"""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from ck_bquant.checks import check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES, ELEMENTS
from ck_bquant.gradients import straight_through
from ck_bquant.packing import ALIGNMENT
from ck_bquant.problem import Problem, Quantized
from ck_bquant.quantization import quantize
from ck_bquant.steps import Chain
from ck_bquant.tensor import QuantTensor
from ck_bquant.validation import Call, describe

Run = Callable[..., Any]

_FP8_ELEMENTS = {e.dtype: name for name, e in ELEMENTS.items() if e.is_fp8}


def adapter_for(a: Any, b: Any, offsets: Any, a_quant: Any) -> Run | None:
    if is_plain_fp8(a) and a.ndim != 2:
        return _with_flat_a
    if is_plain_fp8(a) or is_plain_fp8(b):
        return _with_unit_scales
    if offsets is not None:
        return None
    if isinstance(b, torch.Tensor) and (isinstance(a, QuantTensor) or a_quant is not None):
        return _with_dense_b
    return _with_flat_a if isinstance(a, QuantTensor) and a.ndim == 3 else None


def adapted_problem(a: Any, b: Any, offsets: Any, options: dict[str, Any]) -> Problem:
    """The GEMM that the adapters end up running. Their steps run on the meta device, where they compute nothing."""
    asked = _described(a, b, offsets, **options).problem
    a, b, offsets = map(_without_memory, (a, b, offsets))
    options = {name: _without_memory(value) for name, value in options.items()}
    if _is_dense(b):
        first, *_ = _quantized_matrices(a, asked)
        a, b, options = _widened(b, asked).mT, first.mT, {"out_dtype": torch.float32}
    elif not _is_dense(a) and a.ndim != 2:
        a, options = _flattened(a), {**options, "out_dtype": asked.out.dtype, "out": None}
    problem = describe(_scaled(a), _scaled(b), offsets, **options).problem
    a = replace(problem.a, device=asked.device) if isinstance(problem.a, Quantized) else problem.a
    return replace(problem, a=a, b=replace(problem.b, device=asked.device))


def with_batch_axis(result: QuantTensor, shape: tuple[int, ...]) -> QuantTensor:
    """A quantized result is one matrix. It takes a [B, S, N] shape where no block spans rows."""
    if len(shape) != 3 or result.block[0] != 1:
        return result
    return result._map(lambda part: part.unflatten(0, shape[:2]))._replace(shape=torch.Size(shape))


def _with_unit_scales(run: Run, a: Any, b: Any, *rest: Any) -> Any:
    return run(_scaled(a), _scaled(b), *rest)


def _with_flat_a(run: Run, a: Any, b: Any, *rest: Any) -> Any:
    """Runs on the rows of `a` as one matrix, and gives its batch axes back to the result."""
    offsets, bias, a_quant, *epilogue, out_dtype, out, config = rest
    if any(option is not None for option in (offsets, a_quant, out)):  # which mean something else for the matrix
        out_dtype = _described(a, b, *rest).problem.out.dtype
    out_dtype = torch.bfloat16 if out_dtype is None else out_dtype
    result = run(_flattened(a), b, None, bias, None, *epilogue, out_dtype, None, config)
    shape = (*a.shape[:-1], result.shape[-1])
    if isinstance(result, QuantTensor):
        return with_batch_axis(result, shape)
    return result.view(shape) if out is None else out.copy_(result.view(shape))


def _with_dense_b(run: Run, a: Any, b: torch.Tensor, *rest: Any) -> Any:
    """A takes the weight's place in the transposed product."""
    call = _described(a, b, *rest)
    problem, (_, bias, *_, out, config) = call.problem, rest

    def multiply(a: Any, b: Any, bias: Any, offsets: None, out: torch.Tensor) -> torch.Tensor:
        options = (None, None, None, None, None, torch.float32, None, config)
        parts = [run(b.mT, matrix.mT, *options).mT for matrix in _quantized_matrices(a, problem)]
        sums = parts[0] if len(parts) == 1 else torch.cat(parts)
        if problem.a_quant and a.requires_grad:
            sums = straight_through(sums, a, b)
        return out.copy_((sums if bias is None else sums + bias).reshape(out.shape))

    if out is None and not problem.out_quant:
        out = b.new_empty(call.out_shape, dtype=problem.out.dtype)
    runner = Chain(problem).without_out_quant().without_activation().around(multiply)
    result = runner(a, _widened(b, problem), bias, None, out)
    return with_batch_axis(result, call.out_shape) if problem.out_quant else result


def _described(a: Any, b: Any, offsets: Any, bias: Any = None, a_quant: Any = None, *rest: Any, **named: Any) -> Call:
    """Checks a call as the user made it. Operands that `describe` does not take have stand-ins of the same shape."""
    if is_plain_fp8(a):
        if a_quant is not None:
            raise ValueError(f"a_quant is {a_quant!r}; expected None, as a is quantized already")
        a = a.new_empty((), dtype=torch.bfloat16).expand(a.shape)
    if _is_dense(b) and offsets is None:
        check_tensor("b", b, ACTIVATION_DTYPES)
        b = b.new_empty((), dtype=torch.float8_e4m3fn).expand(b.shape)
    return describe(a, _scaled(b), offsets, bias, a_quant, *rest, **named)


def _without_memory(value: Any) -> Any:
    """A tensor or a QuantTensor on the meta device, with its strides and its distance from an aligned address."""
    if isinstance(value, QuantTensor):
        return value._map(_without_memory)
    if not isinstance(value, torch.Tensor):
        return value
    offset = value.data_ptr() % ALIGNMENT // value.itemsize
    memory = torch.empty(offset + value.untyped_storage().nbytes() // value.itemsize, dtype=value.dtype, device="meta")
    return memory.as_strided(value.shape, value.stride(), offset)


def _widened(b: torch.Tensor, problem: Problem) -> Any:
    """With bf16 on the dense side the other is rounded to bf16 too, which only a bf16 result's error bound allows."""
    return b.float() if b.dtype == torch.bfloat16 and problem.out.dtype != torch.bfloat16 else b


def _quantized_matrices(a: Any, problem: Problem) -> list[Any]:
    """The rows of `a`, in as few quantized matrices as hold them."""
    if problem.a_quant:
        return [quantize(a.reshape(problem.m, problem.k), problem.a_quant)]
    if isinstance(a, QuantTensor) and a.ndim == 2:
        return [a]
    return [_flattened(a)] if _flattens(a) or not problem.m else [a[index] for index in range(a.shape[0])]


def _flattens(a: Any) -> bool:
    """Whether the blocks and packing of a stack's matrices line up as those of one."""
    if not isinstance(a, QuantTensor):
        return True
    return not (a.shuffle or a.packed_axis == -2 or a.block[0] == -1 or a.shape[1] % a.block[0])


def _flattened(a: Any) -> Any:
    """One matrix with all the rows of a stack or a plain FP8 tensor; dense unless `_flattens`."""
    shape = torch.Size((a.shape[:-1].numel(), a.shape[-1]))
    if not isinstance(a, QuantTensor):
        return _scaled(a.reshape(shape))
    if not shape[0]:
        return _scaled(a.data.new_empty(shape, dtype=torch.float8_e4m3fn))
    if not _flattens(a):
        return a.dequantize().flatten(0, 1)
    return a._map(lambda part: part.flatten(0, 1))._replace(shape=shape)


def _is_dense(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and not is_plain_fp8(operand)


def is_plain_fp8(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and operand.dtype in _FP8_ELEMENTS and operand.ndim > 0


def _scaled(operand: Any) -> Any:
    """A plain FP8 tensor as a QuantTensor with a scale of 1."""
    if not is_plain_fp8(operand):
        return operand
    if operand.ndim not in (2, 3):  # A has been flattened
        raise ValueError(f"b has shape {tuple(operand.shape)}; expected a matrix [K, N], or a stack for grouped_gemm")
    if operand.is_cuda and not torch.cuda.is_current_stream_capturing():
        one = _shared_one(torch.cuda.current_stream(operand.device))
    else:
        one = torch.ones((), dtype=torch.float32, device=operand.device)
    return QuantTensor(
        operand, one.expand(*operand.shape[:-2], 1, 1), element=_FP8_ELEMENTS[operand.dtype], block=(-1, -1)
    )


@functools.cache
def _shared_one(stream: torch.cuda.Stream) -> torch.Tensor:
    """Filled on the stream that reads it, so it is ready in time."""
    return torch.ones((), dtype=torch.float32, device=stream.device)
