"""`rollwise report`."""

from pathlib import Path
from typing import Annotated

import typer

from rollwise.cli.findings import AsJson, print_json
from rollwise.text import plain


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.", show_default=False)],
    out: Annotated[
        Path | None, typer.Option("--out", "-o", help="The file to write, in place of the first run's report.html.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write one offline HTML page on a run, or on several side by side."""
    from rollwise.diagnosis.report import write_report  # here, so that --help need not load numpy

    path = write_report(runs, out)
    if as_json:
        print_json({"report": str(path)})
    else:
        print(plain(str(path)))
