"""ck-bquant fit."""

import importlib.util
from pathlib import Path
from typing import Annotated

import typer

from ck_bquant.cli.common import console, say_unread
from ck_bquant.gpu.gemm import rates


def fit(
    sweeps: Annotated[list[Path], typer.Argument(metavar="SWEEP.csv...", help="What `tune --out` wrote on a GPU.")],
    out: Annotated[Path | None, typer.Option(help="By default the planner's own file for that architecture.")] = None,
) -> None:
    """Fit the rates of the cost model, which ranks untuned configs, to sweeps. It needs no GPU."""
    if not importlib.util.find_spec("scipy"):
        raise ImportError("fit needs SciPy: pip install scipy")
    from ck_bquant.tuning import fitting
    from ck_bquant.tuning.journal import read_results

    results = [result for sweep in sweeps for result in read_results(sweep, say_unread) if result.status == "ok"]
    arch = fitting.arch_of(results)
    timings = fitting.Timings(results, say_unread)
    found, out = timings.fitted(), out or rates.path_of(arch)
    fitting.save_rates(found, arch, out)

    console.print(f"Fitted {' and '.join(found)} to {timings.count} timings of {timings.shape_count} shape(s).")
    console.print("The estimate's choice over the fastest of them:")
    for label, each in (("before", timings.present), ("after", found)):
        mean, worst = timings.lags(each)
        console.print(f"  {label}: {mean:.3f} (geometric mean), at most {worst:.2f}")
    console.print(f"Wrote {out}", soft_wrap=True)
