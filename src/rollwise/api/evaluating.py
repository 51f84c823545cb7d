"""Evaluation outside a training run."""

from dataclasses import replace
from pathlib import Path

from rollwise.api.inputs import Job
from rollwise.api.parts import load_parts, memory_errors
from rollwise.api.resuming import date_of
from rollwise.api.task import open_task
from rollwise.config.changes import changed
from rollwise.config.checks import require_model_and_data
from rollwise.errors import InputError
from rollwise.loop.evaluation import evaluate
from rollwise.loop.listener import Listener
from rollwise.records.format import Row
from rollwise.records.reading import Run


def run_evaluation(job: Job, saved: tuple[Run, Path] | None, listener: Listener) -> Row:
    """Of a run's checkpoint, or else of the model that the settings name."""
    config, (run, checkpoint) = job.config, saved or (None, None)
    if config.data.eval:  # the training prompts are not needed, and may be gone
        config = config.model_copy(update={"data": config.data.model_copy(update={"train": []})})
    require_model_and_data(config)
    if run is not None:
        if others := [str(c) for c in changed(run.config, config) if c.breaks_resume and c.key.startswith("model.")]:
            raise InputError(
                f"{checkpoint} does not fit {'; '.join(others)}. Leave those settings as the run had them."
            )
        if (
            config.data.eval is None
            and run.config.run.eval_every is None
            and config.data.train == run.config.data.train
        ):
            listener.notice("This run held nothing out, so it may have trained on these prompts. Give data.eval.")

    with open_task(replace(job, config=config), listener, hold_out=True, today=date_of(run)) as task, memory_errors():
        parts = load_parts(config, task, run, listener, learns=False, folder=checkpoint)
        if checkpoint is not None:
            listener.notice(f"Evaluating {checkpoint}.")
            parts.learner.load_weights(checkpoint)
            parts.rollouts.sampler.update(parts.learner.weights, version=0)
        assert task.held_out is not None
        return evaluate(parts.rollouts, task.held_out, config, check=lambda: None)
