"""Times the GEMM beside its peers on a GPU, and writes a CSV.

python benchmarks/gemm.py --out gemm.csv
CK_BQUANT_AS=sm_80 python benchmarks/gemm.py --own-kernels --formats w4a16 w8a16    # beside Humming's A100 configs

The peers are optional: pip install humming-kernels sgl-deep-gemm. docs/performance.md has the method.
"""

import argparse
import csv
import multiprocessing
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import pandas as pd
import torch
from contenders import FORMATS, OURS, OURS_UNTUNED, ours, peers_of

from ck_bquant.tuning.timing import time_calls

STANDARD_GRID = Path(__file__).parents[1] / "tuning" / "llama3_8b.csv"
M_RANGES = ((1, 16), (17, 256), (257, 1 << 30))
# Quantization alone gives about 0.1. This only makes sure that each contender computes the product.
MAX_ERROR = 0.2
SECONDS = 0.02
ROUNDS = 3


def read_grid(path):
    """The values of M for each (N, K)."""
    grid = defaultdict(set)
    with path.open(newline="") as file:
        for row in csv.DictReader(file):
            grid[int(row["n"]), int(row["k"])].add(int(row["m"]))
    return {shape: sorted(sizes) for shape, sizes in grid.items()}


@torch.no_grad()
def checked_calls(name, shape, sizes, contenders):
    """Yields M and each contender's calls, which have run once."""
    weight = torch.randn(shape, dtype=torch.bfloat16, device="cuda") * 0.02
    prepared = [contender(FORMATS[name], weight, sizes) for contender in contenders]
    for m in sizes:
        x = torch.randn(m, shape[1], dtype=torch.bfloat16, device="cuda")
        x[:, 100::512] *= 64 if FORMATS[name].has_outliers else 1
        expected = (x @ weight.T).float()
        by_name = {contender: calls for calls_for in prepared for contender, calls in calls_for(x).items()}
        for contender, calls in by_name.items():
            error = float((calls[0]() - expected).norm() / expected.norm())
            assert error < MAX_ERROR, f"{contender} is off by {error} on {name}, M = {m}, {shape}"
        yield m, by_name


def times_of(contenders):
    """A card that has rested is faster, and it throttles in bursts. So they take turns, forwards and backwards."""
    times = defaultdict(list)
    for turn in range(ROUNDS):
        for contender in list(contenders)[:: -1 if turn % 2 else 1]:
            times[contender].append(time_calls(contenders[contender], "cuda", SECONDS))
    return {contender: median(each) for contender, each in times.items()}


def compile_kernels(*job):
    """Fills the contenders' disk caches."""
    list(checked_calls(*job))


def speedups(times):
    """From the rows of the CSV to a row for each cell, with the best peer's time over ours, tuned and untuned."""
    table = times.pivot_table(index=["format", "n", "k", "m"], columns="contender", values="us", sort=False)
    best_peer = table.drop(columns=[OURS, OURS_UNTUNED]).min(axis="columns")
    return (
        pd.DataFrame({"tuned": best_peer / table[OURS], "untuned": best_peer / table[OURS_UNTUNED], "us": table[OURS]})
        .dropna()
        .reset_index()
    )


def roofline_us(name, m, n, k):
    """On an H100, at its nominal rates."""
    fmt = FORMATS[name]
    moved = n * k * fmt.weight_bits / 8 + m * (k * (1 if fmt.prequantized else 2) + 2 * n)
    return np.maximum(moved / 3.35e6, 2 * m * n * k / (1979e6 if fmt.activations else 989e6))


def summary(times):
    for name, cells in speedups(times).groupby("format", sort=False):
        for first_m, last_m in M_RANGES:
            if len(within := cells[cells["m"].between(first_m, last_m)]):
                share = roofline_us(name, within["m"], within["n"], within["k"]) / within["us"]
                yield (
                    f"{name}, M from {first_m}: {geometric_mean(within['tuned']):.2f}x the best peer, "
                    f"at worst {within['tuned'].min():.2f}x; untuned {geometric_mean(within['untuned']):.2f}x; "
                    f"{geometric_mean(share):.0%} of an H100's roofline"
                )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shapes", type=Path, default=STANDARD_GRID, help="a CSV with the columns m, n and k")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--own-kernels", action="store_true", help="never take the vendor route")
    parser.add_argument(
        "--workers", type=int, default=10, help="processes that compile first; 0 if the caches are warm"
    )
    parser.add_argument("--out", type=Path, default=Path("gemm.csv"))
    arguments = parser.parse_args()

    product = partial(ours, own_kernels=arguments.own_kernels)
    jobs = [
        (name, shape, sizes, [product] if arguments.no_peers else [*peers_of(FORMATS[name]), product])
        for name in arguments.formats
        for shape, sizes in read_grid(arguments.shapes).items()
    ]
    if arguments.workers:
        with ProcessPoolExecutor(arguments.workers, mp_context=multiprocessing.get_context("spawn")) as pool:
            list(pool.map(compile_kernels, *zip(*jobs, strict=True)))

    with arguments.out.open("w", newline="", buffering=1) as file, torch.no_grad():
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(("format", "contender", "m", "n", "k", "us"))
        for name, shape, *rest in jobs:
            for m, contenders in checked_calls(name, shape, *rest):
                for contender, us in times_of(contenders).items():
                    writer.writerow((name, contender, m, *shape, round(us, 2)))
    print(torch.cuda.get_device_name(), f"torch {torch.__version__}", *summary(pd.read_csv(arguments.out)), sep="\n")


if __name__ == "__main__":
    main()
