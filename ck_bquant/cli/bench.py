"""ck-bquant bench."""

from typing import Annotated

import torch
import typer
from rich.table import Column, Table

from ck_bquant.cli.common import (
    DeviceOption,
    DtypeOption,
    SchemeOption,
    console,
    describe_device,
    device_named,
    dtype_named,
    megabytes,
)
from ck_bquant.cli.measure import check_error, random_matrix, relative_error, time_dense, time_quantized
from ck_bquant.layouts import LAYOUTS, lay_out
from ck_bquant.ops import explain, gemm
from ck_bquant.quantization import quantize
from ck_bquant.scheme import as_scheme

_CHECKED_ROWS = 64


def bench(
    m: Annotated[int, typer.Option("-m", "--m", min=1, help="Rows of A: tokens.")] = 16,
    n: Annotated[int, typer.Option("-n", "--n", min=1, help="Columns of B: output features.")] = 4096,
    k: Annotated[int, typer.Option("-k", "--k", min=1, help="The shared axis: input features.")] = 4096,
    scheme: SchemeOption = "int4_g128",
    dtype: DtypeOption = "bf16",
    layout: Annotated[
        str | None, typer.Option(help=f"A, B and BQ: {', '.join(LAYOUTS)}. By default B is preshuffled.")
    ] = None,
    config: Annotated[str | None, typer.Option(help="A config to run in place of the planner's.")] = None,
    device: DeviceOption = "auto",
) -> None:
    """Check and time one GEMM, beside torch's dense one."""
    chosen, activations, place = as_scheme(scheme), dtype_named(dtype), device_named(device)
    weight = random_matrix(n, k, activations, place, seed=0) * 0.02
    x = random_matrix(m, k, activations, place, seed=1)
    quantized = quantize(weight, chosen)
    a, b = (x, quantized.preshuffle().T) if layout is None else lay_out(x, quantized.T, layout.upper())
    explanation = explain(a, b, config=config)

    console.print(f"M = {m}, N = {n}, K = {k}, {dtype}, {layout or 'preshuffled'}, on {describe_device(place)}")
    console.print(str(explanation))
    rows = slice(None, None, max(1, m // _CHECKED_ROWS))
    error = relative_error(gemm(a, b, config=config)[rows], a[rows].double() @ b.dequantize(torch.float64))
    check_error(error, activations)
    console.print(f"Error against float64: {error:.1e}")

    ours, dense = time_quantized(a, b, config), time_dense(x, weight)
    table = Table("", *(Column(header, justify="right") for header in ("weight", "us", "TFLOPS", "GB/s", "speedup")))
    for name, size, micros in ((scheme, b.nbytes, ours), (f"torch {dtype}", weight.nbytes, dense)):
        moved = size + m * (k + n) * activations.itemsize
        rates = f"{2 * m * n * k / micros / 1e6:,.2f}", f"{moved / micros / 1e3:,.1f}"
        table.add_row(name, megabytes(size), f"{micros:,.1f}", *rates, f"{dense / micros:.2f}x")
    console.print(table)
