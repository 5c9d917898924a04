"""The arguments by which `tune` and `warm` are given shapes."""

import re
from pathlib import Path
from typing import Annotated

import typer

from ck_bquant.tuning.shapes import NONE, Shape, read_shapes

_FILLS = "For rows that have none. Repeat it for several."
ShapesArgument = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[SHAPES.csv]...",
        help="Columns m, n, k, and optionally scheme, a_quant, dtype, layout, groups, activation and out_quant.",
    ),
]
ModelOption = Annotated[str | None, typer.Option("--model", help="A Hugging Face name or folder to take shapes from.")]
TpOption = Annotated[int, typer.Option("--tp", min=1, help="How many devices share each layer of --model.")]
TokensOption = Annotated[str | None, typer.Option("--tokens", help="Values of M for --model, such as 1,16,256.")]
FusedOption = Annotated[bool, typer.Option("--fused", help="Join the layers of --model that ck.fuse joins.")]
VllmOption = Annotated[bool, typer.Option("--vllm", help="Take the layers of --model as the vLLM plugin runs them.")]
SchemesOption = Annotated[list[str] | None, typer.Option("--scheme", help=f"How weights are quantized. {_FILLS}")]
AQuantsOption = Annotated[list[str] | None, typer.Option("--a-quant", help=f"A scheme for A, or none. {_FILLS}")]
DtypesOption = Annotated[list[str] | None, typer.Option("--dtype", help=f"bf16, fp16 or fp32. {_FILLS}")]
LayoutsOption = Annotated[list[str] | None, typer.Option("--layout", help=f"Such as RCC, or all. {_FILLS}")]


def chosen_shapes(
    files: list[Path] | None,
    model: str | None,
    tp: int,
    tokens: str | None,
    fused: bool,
    vllm: bool,
    **options: list[str] | None,
) -> list[Shape]:
    """`options` are named for the columns that they fill."""
    if not files and model is None:
        raise ValueError("no shapes were given; expected a CSV file, or --model")
    if model is None and (tp != 1 or tokens or fused or vllm):
        raise ValueError("--tp, --tokens, --fused or --vllm was given without --model; expected them only with it")
    if tokens is not None and not re.fullmatch(r" *[1-9][0-9]*( *, *[1-9][0-9]*)* *", tokens):
        raise ValueError(f"tokens is {tokens!r}; expected whole numbers of at least 1, such as 1,16,256")
    defaults = {column: values for column, values in options.items() if values}
    shapes = [shape for path in files or () for shape in read_shapes(path, defaults)]
    if model is not None:
        from ck_bquant.tuning.frames import shapes_of
        from ck_bquant.tuning.models import TOKENS, model_shapes

        counts = [int(count) for count in tokens.split(",")] if tokens else TOKENS
        frame = model_shapes(
            model, tp=tp, tokens=counts, a_quants=defaults.get("a_quant", [NONE]), fused=fused, vllm=vllm
        )
        shapes += shapes_of(frame, defaults)
    return list(dict.fromkeys(shapes))
