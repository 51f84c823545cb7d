"""Watches an ordinary training run, and ends it before it spends time on saving."""

import tempfile
from collections.abc import Callable
from contextlib import suppress

from rollwise.records.reading import open_run
from rollwise.trainer.job import job_from_python
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.training import run_training


class _EnoughError(BaseException):
    """The loop would save on an `Exception`."""


def watch(recipe: str | dict | None, settings: dict, steps: int, on_step: Callable, data=None, rewards=None) -> dict:
    """Returns the run's plan."""

    class Watcher(ProgressLogger):
        def notice(self, text) -> None:
            pass

        def stepped(self, row) -> None:
            on_step(row)
            if row["step"] == steps:
                raise _EnoughError

    with tempfile.TemporaryDirectory() as folder:
        # The run has steps to spare, so that an asynchronous one is still sampling ahead at the end.
        settings = settings | {"run.dir": folder, "run.steps": steps + 10, "run.eval_every": None}
        with suppress(_EnoughError):
            run_training(job_from_python(recipe, None, {"train": data}, rewards, settings, (), Watcher()), Watcher())
        return open_run(folder).header["plan"]
