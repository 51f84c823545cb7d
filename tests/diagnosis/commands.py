"""What the tests of `doctor`, `report` and `show` share."""

import typer
from typer.testing import CliRunner

from rollwise.records.format import RunPaths
from tests.diagnosis.simulator import Scenario


def invoke(command, *arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)


def killed_run(folder):
    """Three steps, with the last row, and the last group inside one of its characters, only half written."""
    paths = RunPaths(Scenario(steps=3).write(folder))
    paths.metrics.write_bytes(paths.metrics.read_bytes()[:-200])
    with paths.rollouts_of(3).open("ab") as file:
        file.write('{"step": 3, "prompt": "é'.encode()[:-1])
    return folder
