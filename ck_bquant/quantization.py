"""quantize and its relatives. Each is one kernel where the device has one for the scheme, and torch ops otherwise."""

from collections.abc import Callable
from dataclasses import replace

import torch

from ck_bquant.checks import check_dtype, check_tensor
from ck_bquant.dispatch import kernels_for, prepared
from ck_bquant.encoding import quantize_in_torch
from ck_bquant.formats import ACTIVATION_DTYPES, SCALE_DTYPES
from ck_bquant.groups import check_offsets, pad_groups, padded_rows
from ck_bquant.packing import grid_shape
from ck_bquant.quantize_config import QuantizeConfig, checked_config
from ck_bquant.scheme import Scheme, as_scheme
from ck_bquant.tensor import QuantTensor
from ck_bquant.tracing import is_tracing, quantizers


def quantize(
    x: torch.Tensor,
    scheme: Scheme | str,
    *,
    scales: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    config: QuantizeConfig | None = None,
) -> QuantTensor:
    """Rounds `x` to the nearest codes of `scheme`. The result is plain and row-major.

    Finite values beyond the range of a scale saturate. NaN and infinity come out as NaN.

    Args:
        x: A matrix or a stack of matrices in bf16, fp16 or fp32, with any strides.
        scheme: A Scheme, or a name such as "int4_g128".
        scales: One for each block, to use in place of scales chosen from `x`. They keep their dtype.
        offsets: The end row of each group of a matrix, as int32 on its device. No block spans two groups: the result
            has each group padded with zero rows to whole blocks (see `padded_offsets`), and zeros after the last.
        config: Overrides how a GPU kernel divides the work.
    """
    if is_tracing():
        return quantizers.quantize(x, scheme, scales, offsets, config)
    return prepared(_prepare_quantize, (x, scales, offsets), (scheme, config))(x, scales, offsets)


def quantize_both(
    x: torch.Tensor, scheme: Scheme | str, *, offsets: torch.Tensor | None = None, config: QuantizeConfig | None = None
) -> tuple[QuantTensor, QuantTensor]:
    """`quantize` with the scheme's block and with that block transposed. Row-wise blocks need one read of `x`."""
    if is_tracing():
        return quantizers.quantize_both(x, scheme, offsets, config)
    return prepared(_prepare_both, (x, offsets), (scheme, config))(x, offsets)


def round_trip(x: torch.Tensor, scheme: Scheme | str, dtype: torch.dtype) -> torch.Tensor:
    """`quantize(x, scheme).dequantize(dtype)`, row-major."""
    return prepared(_prepare_round_trip, (x,), (scheme, dtype))(x)


def check_input(x: torch.Tensor) -> None:
    check_tensor("x", x, ACTIVATION_DTYPES)
    if x.ndim not in (2, 3):
        raise ValueError(f"x has shape {tuple(x.shape)}; expected a matrix or a stack of matrices")


def _result_shape(x: torch.Tensor, scheme: Scheme, offsets: torch.Tensor | None) -> tuple[int, ...]:
    check_input(x)
    if offsets is None:
        return x.shape
    check_offsets(offsets, x.device)
    if x.ndim != 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; expected a matrix, as offsets were given")
    if scheme.block[0] == -1:
        raise ValueError(f"offsets were given with block {scheme.block}; expected a block of a fixed number of rows")
    return padded_rows(len(x), len(offsets), scheme.block[0]), x.shape[1]


def _prepare_quantize(
    x: torch.Tensor,
    scales: torch.Tensor | None,
    offsets: torch.Tensor | None,
    named: Scheme | str,
    config: QuantizeConfig | None,
) -> Callable[..., QuantTensor]:
    scheme, config = as_scheme(named), checked_config(config)
    shape = _result_shape(x, scheme, offsets)
    if scales is not None:
        check_tensor("scales", scales, SCALE_DTYPES, shape=grid_shape(shape, scheme.block), device=x.device)

    kernels = kernels_for(x.device, x.shape)
    if kernels and (run := kernels.quantize(x, scales, offsets, scheme, config)):
        return run
    if offsets is None:
        return lambda x, scales, offsets: quantize_in_torch(x, scheme, scales)
    return lambda x, scales, offsets: quantize(
        pad_groups(x, offsets, scheme.block[0]), scheme, scales=scales, config=config
    )


def _prepare_both(
    x: torch.Tensor, offsets: torch.Tensor | None, named: Scheme | str, config: QuantizeConfig | None
) -> Callable[..., tuple[QuantTensor, QuantTensor]]:
    scheme, config = as_scheme(named), checked_config(config)
    transposed = replace(scheme, block=scheme.block[::-1])
    for each in (scheme, transposed):
        _result_shape(x, each, offsets)

    def apart(x: torch.Tensor, offsets: torch.Tensor | None) -> tuple[QuantTensor, QuantTensor]:
        first = quantize(x, scheme, offsets=offsets, config=config)
        return first, first if transposed == scheme else quantize(x, transposed, offsets=offsets, config=config)

    kernels = kernels_for(x.device, x.shape)
    return (kernels and kernels.quantize_in_bands(x, offsets, (scheme, transposed), config)) or apart  # type: ignore[return-value]


def _prepare_round_trip(
    x: torch.Tensor, named: Scheme | str, dtype: torch.dtype
) -> Callable[[torch.Tensor], torch.Tensor]:
    scheme = as_scheme(named)
    check_input(x)
    check_dtype("dtype", dtype, (*ACTIVATION_DTYPES, torch.float64))
    kernels = kernels_for(x.device, x.shape)
    return (kernels and kernels.round_trip(x, scheme, dtype)) or (lambda x: quantize(x, scheme).dequantize(dtype))
