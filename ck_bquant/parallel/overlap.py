"""All-gather -> GEMM and GEMM -> reduce-scatter, in windows of rows so that one travels while another is multiplied."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ck_bquant.base.checks import check_dtype, check_tensor
from ck_bquant.formats import ACTIVATION_DTYPES
from ck_bquant.ops.gemm import Operand, linear
from ck_bquant.ops.quantize import quantize
from ck_bquant.plan.validation import describe, optional_scheme
from ck_bquant.scheme import Scheme
from ck_bquant.tensor import QuantTensor

# A window's GEMM needs enough rows to be bound by arithmetic, as each one reads the whole weight.
_MIN_WINDOW_ROWS = 512
_MAX_WINDOWS = 4


def all_gather_gemm(
    x: torch.Tensor,
    weights: QuantTensor | Sequence[QuantTensor],
    group: dist.ProcessGroup | None = None,
    *,
    a_quant: Scheme | str | None,
    gather_dim: int = 0,
    windows: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> Any:
    """`linear` of every rank's `x`, joined along `gather_dim`, with each of this rank's weights.

    Args:
        x: [..., K], of the same shape and dtype on every rank.
        weights: One [N, K] weight, which gives a tensor, or several, which give a list.
        group: Defaults to all ranks.
        a_quant: `x` travels as the codes and scales of this scheme, whose blocks lie within a row. None sends it dense.
        gather_dim: Any axis but the last.
        windows: How many parts travel one after another; by default as many as keep the GEMMs large.
        out_dtype: Defaults to that of `x`.
    """
    listed: list[Any] = list(weights) if isinstance(weights, list | tuple) else [weights]
    moved = _axis_first(x, "gather_dim", gather_dim, listed, out_dtype)
    scheme, ranks = _row_scheme("a_quant", a_quant), dist.get_world_size(group)
    rows = moved.flatten(0, -2)
    runs = _windows(len(rows), windows)

    def gather(arrived: torch.Tensor, own: torch.Tensor) -> Any:
        return dist.all_gather_into_tensor(arrived, own, group=group, async_op=True)

    arrivals = [_send(quantize(rows[run], scheme) if scheme else rows[run], gather, ranks) for run in runs]
    outs = [x.new_empty((ranks, len(rows), w.shape[0]), dtype=out_dtype) for w in listed]
    for run, arrival in zip(runs, arrivals, strict=True):
        # One window is one GEMM. Else each rank's rows go straight to their place, which saves a copy of the output.
        pieces = _split_rows(arrival(), 1 if len(runs) == 1 else ranks)
        for w, out in zip(listed, outs, strict=True):
            for piece, target in zip(pieces, [out.flatten(0, 1)] if len(runs) == 1 else out[:, run], strict=True):
                linear(piece, w, out=target)
    shape = (ranks * len(moved), *moved.shape[1:-1])
    results = [out.view(*shape, out.shape[-1]).movedim(0, gather_dim).contiguous() for out in outs]
    return results[0] if isinstance(weights, QuantTensor) else results


def gemm_reduce_scatter(
    x: torch.Tensor,
    weight: QuantTensor,
    group: dist.ProcessGroup | None = None,
    *,
    bias: torch.Tensor | None = None,
    a_quant: Scheme | str | None = None,
    send_as: torch.dtype | Scheme | str = torch.float32,
    scatter_dim: int = 0,
    windows: int | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """This rank's part, along `scatter_dim`, of the sum of every rank's `linear(x, weight)`.

    Args:
        x: [..., K], this rank's columns. The other axes are the same on every rank.
        weight: [N, K], the matching columns.
        group: Defaults to all ranks.
        bias: [N], added once.
        a_quant: As for `linear`, with blocks that lie within a row.
        send_as: How partial sums travel: a dtype, or a scheme such as "fp8_g128". They are added in fp32.
        scatter_dim: Any axis but the last, whose size the number of ranks divides.
        windows: How many parts travel one after another; by default as many as keep the GEMMs large.
        out_dtype: Defaults to that of `x`.
    """
    moved = _axis_first(x, "scatter_dim", scatter_dim, [weight], out_dtype, bias)
    ranks, n = dist.get_world_size(group), weight.shape[0]
    if len(moved) % ranks:
        raise ValueError(f"x has {len(moved)} along scatter_dim; expected a multiple of the {ranks} ranks")
    options: dict[str, Any] = {"a_quant": _row_scheme("a_quant", a_quant)}
    if isinstance(send_as, torch.dtype) or send_as is None:
        check_dtype("send_as", send_as, ACTIVATION_DTYPES)
        options["out_dtype"] = send_as
    else:
        options |= {"out_quant": _row_scheme("send_as", send_as), "out_dtype": torch.float32}
    rows = moved.flatten(0, -2).unflatten(0, (ranks, moved.shape[:-1].numel() // ranks))
    runs = _windows(rows.shape[1], windows)

    def exchange(arrived: torch.Tensor, own: torch.Tensor) -> Any:
        return dist.all_to_all_single(arrived, own, group=group, async_op=True)

    arrivals = [_send(linear(rows[:, run].flatten(0, 1), weight, **options), exchange, 1) for run in runs]
    out = x.new_empty((rows.shape[1], n), dtype=out_dtype)
    for run, arrival in zip(runs, arrivals, strict=True):
        shares = arrival()
        shares = shares.dequantize() if isinstance(shares, QuantTensor) else shares
        sums = shares.view(ranks, run.stop - run.start, n).sum(0, dtype=torch.float32)
        out[run] = sums if bias is None else sums + bias
    return out.view(len(moved) // ranks, *moved.shape[1:-1], n).movedim(0, scatter_dim).contiguous()


def _axis_first(
    x: torch.Tensor, name: str, axis: int, weights: list[Any], out_dtype: Any, bias: Any = None
) -> torch.Tensor:
    """Checks all that a GEMM would, since a rank that fails halfway leaves the others waiting."""
    check_tensor("x", x, ACTIVATION_DTYPES)
    if type(axis) is not int or not -x.ndim <= axis < x.ndim or axis % x.ndim == x.ndim - 1:
        raise ValueError(f"{name} is {axis!r} for x of shape {tuple(x.shape)}; expected any axis but the last")
    if torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)):
        raise ValueError("x or bias requires grad; expected torch.no_grad(), as no gradient flows through this call")
    for weight in weights:
        if not isinstance(weight, QuantTensor):
            raise TypeError(f"a weight is a {type(weight).__name__}; expected a QuantTensor (see quantize)")
        describe(x, weight.mT, bias=bias, out_dtype=out_dtype)
    return x.movedim(axis, 0)


def _row_scheme(name: str, named: Scheme | str | None) -> Scheme | None:
    scheme = optional_scheme(name, named)
    if scheme and (block := scheme.static_block)[0] != 1:
        raise ValueError(f"{name} has blocks of {block}; expected blocks within a row, such as 'fp8_g128'")
    return scheme


def _windows(rows: int, count: int | None) -> list[slice]:
    if count is None:
        count = min(max(rows // _MIN_WINDOW_ROWS, 1), _MAX_WINDOWS)
    if type(count) is not int or count < 1:
        raise ValueError(f"windows is {count!r}; expected a positive integer or None")
    ends = sorted({rows * window // count for window in range(count + 1)})
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _send(own: Operand, collective: Callable[..., Any], growth: int) -> Callable[[], Any]:
    """Starts a collective that returns `growth` times the rows. The result waits for them."""
    pending = []

    def send(part: torch.Tensor) -> torch.Tensor:
        # As bytes, because no back end knows every eight-bit float.
        arrived = part.new_empty((growth * len(part), part.shape[1]))
        pending.append(collective(*(each.reshape(-1).contiguous().view(torch.uint8) for each in (arrived, part))))
        return arrived

    shape = torch.Size((growth * own.shape[0], own.shape[1]))
    arrived = own.map_parts(send).with_fields(shape=shape) if isinstance(own, QuantTensor) else send(own)

    def wait() -> Operand:
        for work in pending:
            work.wait()
        return arrived

    return wait


def _split_rows(rows: Operand, count: int) -> Sequence[Operand]:
    if isinstance(rows, torch.Tensor):
        return rows.chunk(count)
    shape = torch.Size((count, rows.shape[0] // count, rows.shape[1]))
    stack = rows.map_parts(lambda part: part.unflatten(0, shape[:2])).with_fields(shape=shape)
    return [stack[index] for index in range(count)]
