"""Restates GEMMs on other operands as ones that the back ends take: a matrix A and a QuantTensor B.

Each adapter takes execution.run and then that function's own arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ck_bquant.checks import check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES, ELEMENTS
from ck_bquant.quantization import quantize
from ck_bquant.steps import Chain
from ck_bquant.tensor import QuantTensor
from ck_bquant.validation import describe

Run = Callable[..., Any]

_FP8_ELEMENTS = {e.dtype: name for name, e in ELEMENTS.items() if e.bits == 8 and e.dtype != torch.int8}


def adapter_for(a: Any, b: Any, offsets: Any, a_quant: Any) -> Run | None:
    if is_plain_fp8(a) or is_plain_fp8(b):
        return _with_unit_scales
    if isinstance(a, QuantTensor) and a.ndim == 3 and offsets is None:
        return _with_flat_a
    if isinstance(b, torch.Tensor) and offsets is None and (isinstance(a, QuantTensor) or a_quant is not None):
        return _with_dense_b
    return None


def operands_to_explain(a: Any, b: Any, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """The operands and options of the GEMM that the adapters end up running."""
    a, b = _scaled(a), _scaled(b)
    if isinstance(a, QuantTensor) and a.ndim == 3:
        a, options = _flattened(a), {**options, "out": None}
    if not isinstance(b, torch.Tensor):
        return a, b, options
    a = a if isinstance(a, QuantTensor) else quantize(a.reshape(-1, a.shape[-1]), options["a_quant"])
    return b.mT, a.mT, {"out_dtype": torch.float32, "config": options.get("config")}


def with_batch_axis(result: QuantTensor, shape: tuple[int, ...]) -> QuantTensor:
    """A quantized result is one matrix. It takes a [B, S, N] shape where no block spans rows."""
    if len(shape) != 3 or result.block[0] != 1:
        return result
    return result._map(lambda part: part.unflatten(0, shape[:2]))._replace(shape=torch.Size(shape))


def _with_unit_scales(run: Run, a: Any, b: Any, *rest: Any) -> Any:
    if is_plain_fp8(a) and a.ndim not in (0, 2):
        return _on_rows(run, a.shape[:-1], _scaled(a.reshape(a.shape[:-1].numel(), a.shape[-1])), b, *rest)
    return run(_scaled(a), _scaled(b), *rest)


def _with_flat_a(run: Run, a: QuantTensor, *rest: Any) -> Any:
    return _on_rows(run, a.shape[:-1], _flattened(a), *rest)


def _on_rows(run: Run, batch: torch.Size, a: Any, *rest: Any) -> Any:
    """Runs on `a`, whose batch axes have been flattened, and gives them back to the result."""
    *others, out_dtype, out, config = rest
    if out is not None:
        check_tensor("out", out, (out_dtype,) if out_dtype else ACTIVATION_DTYPES)
    result = run(a, *others, out_dtype or (torch.bfloat16 if out is None else out.dtype), None, config)
    shape = (*batch, result.shape[-1])
    if isinstance(result, QuantTensor) and out is None:
        return with_batch_axis(result, shape)
    if out is None:
        return result.view(shape)
    check_tensor("out", out, ACTIVATION_DTYPES, shape=shape, device=result.device)
    return out.copy_(result.view(shape))


def _with_dense_b(run: Run, a: Any, b: torch.Tensor, *rest: Any) -> Any:
    """A takes the weight's place in the transposed product."""
    check_tensor("b", b, ACTIVATION_DTYPES)
    stand_in = _scaled(b.new_empty((), dtype=torch.float8_e4m3fn).expand(b.shape))
    call = describe(a, stand_in, *rest)
    problem, (_, bias, *_, out, config) = call.problem, rest
    if problem.a_quant:
        a = quantize(a.reshape(problem.m, problem.k), problem.a_quant)
    # With bf16 on the dense side the other is rounded to bf16 too, which only a bf16 result's error bound allows.
    dense: Any = b.float() if b.dtype == torch.bfloat16 and problem.out.dtype != torch.bfloat16 else b

    def multiply(a: QuantTensor, b: Any, bias: Any, offsets: None, out: torch.Tensor) -> torch.Tensor:
        sums = run(b.mT, a.mT, None, None, None, None, None, torch.float32, None, config).mT
        return out.copy_((sums if bias is None else sums + bias).reshape(out.shape))

    if out is None and not problem.out_quant:
        out = b.new_empty(call.out_shape, dtype=problem.out.dtype)
    result = Chain(problem).without_out_quant().without_activation().around(multiply)(a, dense, bias, None, out)
    return with_batch_axis(result, call.out_shape) if problem.out_quant else result


def _flattened(stack: QuantTensor) -> QuantTensor | torch.Tensor:
    """One matrix with the rows of all; dense if its blocks or packing would not line up."""
    count, rows, columns = stack.shape
    if stack.shuffle or stack.packed_axis == -2 or stack.block[0] == -1 or rows % stack.block[0]:
        return stack.dequantize().flatten(0, 1)
    return stack._map(lambda part: part.flatten(0, 1))._replace(shape=torch.Size((count * rows, columns)))


def is_plain_fp8(operand: Any) -> bool:
    return isinstance(operand, torch.Tensor) and operand.dtype in _FP8_ELEMENTS and operand.ndim > 0


def _scaled(operand: Any) -> Any:
    """A plain FP8 tensor as a QuantTensor with a scale of 1."""
    if not is_plain_fp8(operand):
        return operand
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
