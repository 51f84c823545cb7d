"""`rollwise export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from rollwise.cli.config import Step
from rollwise.text import plain


def export(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder for the model.")],
    step: Step = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"],
        typer.Option(help="16 bits halve the size. bfloat16 adds rounding noise; float16 can erase small updates."),
    ] = "float32",
    adapter: Annotated[bool, typer.Option("--adapter", help="Write a LoRA run's adapter alone, for peft.")] = False,
    push: Annotated[
        str | None, typer.Option(metavar="USER/NAME", help="Also upload it to this private repository on the hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Push to a public repository.")] = False,
) -> None:
    """Write a checkpoint as a model for from_pretrained, with a model card. By default, an adapter is merged in."""
    from rollwise.trainer.export import export_checkpoint

    export_checkpoint(run, out, step, dtype, adapter, push, public, lambda line: print(plain(line), flush=True))
