"""`rollwise train`."""

import json
import sys

import typer

from rollwise.cli.config import Arguments, Waive, settings_from
from rollwise.cli.findings import AsJson
from rollwise.cli.progress import logger_for
from rollwise.records.format import Row, RunPaths
from rollwise.text import plain
from rollwise.trainer.logger import held_out_figures, print_line


def train(arguments: Arguments = None, waive: Waive = None, as_json: AsJson = False) -> None:
    """Train a model. The same command resumes the run."""
    loaded = settings_from(arguments, waive)
    from rollwise.trainer.job import Job
    from rollwise.trainer.training import run_training

    with logger_for(sys.stderr if as_json else sys.stdout) as logger:
        result = run_training(Job.of(loaded), logger)
    if as_json:
        folders = {"run_dir": str(result.run_dir), "model_dir": str(result.model_dir)}
        lines = [json.dumps(folders | {"ok": result.ok, "message": result.message, "metrics": result.metrics})]
    else:
        lines = [plain(result.message), *_before_and_after(result.metrics)]
        report = RunPaths(result.run_dir).report
        lines.append(plain(f"The model is in {result.model_dir}{f', and the report is {report}' * report.is_file()}."))
    for line in lines:
        print_line(sys.stdout, line)
    raise typer.Exit(0 if result.ok else 1)


def _before_and_after(rows: list[Row]) -> list[str]:
    by_step = {row["step"]: figures for row in rows if (figures := held_out_figures(row))}
    before = by_step.pop(0, {})
    after = by_step[max(by_step)] if by_step else {}
    return [
        f"Held-out {name} {when} {figures[name]}"
        for name in before | after
        for when, figures in (("before:", before), ("after: ", after))
        if name in figures
    ]
