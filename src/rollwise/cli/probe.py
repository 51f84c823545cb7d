"""`rollwise probe`."""

from typing import Annotated

import typer

from rollwise.cli.config import Arguments, settings_from
from rollwise.cli.findings import AsJson, print_json, print_probe
from rollwise.trainer.logger import ProgressLogger


def probe(
    arguments: Arguments = None,
    groups: Annotated[int, typer.Option(min=2, help="How many prompts to try.")] = 32,
    seconds: Annotated[
        float | None, typer.Option(help="How long to sample for at most; 120 by default.", show_default=False)
    ] = None,
    rescore: Annotated[
        bool | None,
        typer.Option(
            "--rescore/--no-rescore",
            help="Score references and parts of answers, to test the format. By default, unless a reward is a judge.",
            show_default=False,
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say, before training, whether this model can learn this task."""
    loaded = settings_from(arguments, None)
    from rollwise.trainer.job import Job
    from rollwise.trainer.probing import run_probe

    result = run_probe(Job.of(loaded), groups, ProgressLogger(), seconds, rescore, arguments or [])
    if as_json:
        print_json(result.to_json(), indent=None)
    else:
        print_probe(result)
    raise typer.Exit(0 if result.verdict == "ready" else 1)
