"""ck-bquant tune and ck-bquant merge."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import box
from rich.table import Column, Table

from ck_bquant.cli import workloads
from ck_bquant.cli.common import DeviceOption, console, say_unread, stderr
from ck_bquant.plan import tables
from ck_bquant.tuning.defaults import CANDIDATES, TIMEOUT_SECONDS
from ck_bquant.tuning.devices import device_named
from ck_bquant.tuning.recording import record

if TYPE_CHECKING:
    from ck_bquant.tuning.summary import Summary

TableOption = Annotated[
    Path | None, typer.Option("--table", help="Where winners go; by default CK_BQUANT_TABLE, or the cache folder.")
]


def tune(
    files: workloads.ShapesArgument = None,
    model: workloads.ModelOption = None,
    tp: workloads.TpOption = 1,
    tokens: workloads.TokensOption = None,
    fused: workloads.FusedOption = False,
    vllm: workloads.VllmOption = False,
    scheme: workloads.SchemesOption = None,
    a_quant: workloads.AQuantsOption = None,
    dtype: workloads.DtypesOption = None,
    layout: workloads.LayoutsOption = None,
    out: Annotated[Path, typer.Option(help="Gets a row for each candidate. A sweep resumes from it.")] = Path(
        "sweep.csv"
    ),
    table: TableOption = None,
    candidates: Annotated[int, typer.Option(min=1, help="How many configs to time for each shape.")] = CANDIDATES,
    exhaustive: Annotated[bool, typer.Option("--exhaustive", help="Time every legal config.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds until a candidate counts as hung.")] = TIMEOUT_SECONDS,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the shapes and stop.")] = False,
    device: DeviceOption = "auto",
) -> None:
    """Find the fastest correct config for each shape, and save it for later GEMMs."""
    shapes = workloads.chosen_shapes(
        files, model, tp, tokens, fused, vllm, scheme=scheme, a_quant=a_quant, dtype=dtype, layout=layout
    )
    if dry_run:
        console.print("\n".join(map(str, shapes)), soft_wrap=True)
        return
    from ck_bquant.tuning.summary import summarize
    from ck_bquant.tuning.tuner import Tuner

    table = table or tables.user_table()
    try:
        with Tuner(device_named(device), timeout=timeout) as tuner:
            summaries = summarize(tuner.run(shapes, out, table, None if exhaustive else candidates))
    except KeyboardInterrupt:
        stderr.print(f"Interrupted. The results so far are in {out}; the same command resumes.", soft_wrap=True)
        raise SystemExit(130) from None
    _show(summaries)
    console.print(f"Every candidate is in {out}; `ck-bquant report {out}` plots them.", soft_wrap=True)
    if not any(summary.best for summary in summaries):
        raise ValueError("no shape could be tuned")
    _say_where(table)


def merge(
    sources: Annotated[list[Path], typer.Argument(metavar="TABLE.csv...", help="Tuned tables, from any machines.")],
    table: TableOption = None,
) -> None:
    """Merge tuned tables into yours. Of two rows for the same device and shape, the one measured later stays."""
    entries = [entry for source in sources for entry in tables.read_table(source, say_unread)]
    table = table or tables.user_table()
    record(entries, table)
    console.print(f"Read {len(entries)} row(s).")
    _say_where(table)


def _say_where(table: Path) -> None:
    use = "later GEMMs use it" if table.resolve() == tables.user_table().resolve() else "set CK_BQUANT_TABLE to use it"
    console.print(f"The winners are in {table}; {use}.", soft_wrap=True)


def _show(summaries: list["Summary"]) -> None:
    from ck_bquant.tuning.summary import mean_speedup, number

    words = (Column(header, overflow="fold") for header in ("M x N x K", "config"))
    figures = (Column(header, justify="right", no_wrap=True) for header in ("us", "speedup", "roofline"))
    table = Table(*words, *figures, box=box.SIMPLE_HEAD, pad_edge=False)
    for summary in summaries:
        if best := summary.best:
            cells = f"{best.us:,.1f}", number(summary.speedup, ".2f"), number(best.roofline, ".0%")
            table.add_row(str(summary.shape), best.config, *cells)
    if table.rows:
        console.print(table)
    for summary in summaries:
        for (status, note), count in Counter((each.status, each.note) for each in summary.failures[:3]).items():
            which = f"{count} candidate(s) " if summary.failures[0].config else ""
            console.print(f"{summary.shape}: {which}{status}: {note}", style="yellow", soft_wrap=True)
    statuses = Counter(result.status for summary in summaries for result in summary.results)
    console.print(f"Candidates: {', '.join(f'{count} {status}' for status, count in statuses.items())}.")
    if speedup := number(mean_speedup(summaries), ".3f"):
        console.print(f"Tuned is {speedup}x as fast as untuned (geometric mean).")
