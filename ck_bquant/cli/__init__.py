"""The ck-bquant command."""

import typer

from ck_bquant.cli.bench import bench
from ck_bquant.cli.common import with_clean_errors
from ck_bquant.cli.demo import demo
from ck_bquant.cli.generate import generate
from ck_bquant.cli.info import info

app = typer.Typer(
    help="Block-quantized GEMM for PyTorch.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (info, demo, bench, generate):
    app.command()(with_clean_errors(command))
