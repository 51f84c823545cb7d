"""`rollwise doctor`."""

from pathlib import Path
from typing import Annotated

import typer

from rollwise.cli.findings import AsJson, print_diagnosis, print_json

RunFolder = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", show_default=False)]


def doctor(run: RunFolder, as_json: AsJson = False) -> None:
    """Say whether a run learns, and if not, why. Exits with 1 if it finds a fault or the run is degrading."""
    from rollwise.diagnosis.doctor import diagnose  # here, so that --help need not load numpy

    diagnosis = diagnose(run)
    if as_json:
        print_json(diagnosis.to_json())
    else:
        print_diagnosis(diagnosis)
    if diagnosis.findings or diagnosis.verdict == "degrading":
        raise typer.Exit(1)
