"""Checks that the settings and the prompts still fit the run in the folder."""

from datetime import date

from rollwise.config.changes import changed
from rollwise.config.schema import Config
from rollwise.data.prompts import PromptSet
from rollwise.errors import InputError
from rollwise.records.reading import Run

FIX = "Undo that, or choose another run.dir."


def require_resumable(earlier: Run, config: Config) -> None:
    root, changes = earlier.paths.root, changed(earlier.config, config)
    if (breaking := [str(change) for change in changes if change.breaks_resume]) and has_trained(earlier):
        raise InputError(f"{root} holds a run that cannot go on with {'; '.join(breaking)}. {FIX}")
    if not earlier.checkpoint_steps():
        stopped_untrained = [row["step"] for row in earlier.recovered_metrics()[0]] == [0]  # by a callback
        if earlier.paths.model.exists() and not stopped_untrained:
            raise InputError(f"{root} holds a trained model but no checkpoint to resume from. Choose another run.dir.")


def require_same_prompts(earlier: Run, train: PromptSet) -> None:
    if earlier.header["data"] != train.fingerprint and has_trained(earlier):
        raise InputError(
            f"The training prompts are not those that {earlier.paths.root} began with, so its place among them has no "
            f"meaning. The data has changed, or data.*, or what run.eval_every holds out. {FIX} If a notice says "
            "that a row is kept as data, the run may have begun without that row: see docs/data.md."
        )


def date_of(run: Run | None) -> date:
    return date.today() if run is None else date.fromisoformat(str(run.header["began"]))


def has_trained(run: Run) -> bool:
    """False for a run that failed at start-up, which may therefore restart with any settings."""
    return bool(run.rollout_steps() or run.checkpoint_steps())
