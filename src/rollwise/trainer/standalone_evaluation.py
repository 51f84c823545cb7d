"""`rollwise eval`: refuses all that it can without torch, and then starts the evaluation."""

from dataclasses import replace
from pathlib import Path

from rollwise.config.changes import changed
from rollwise.config.checks import require_model_and_data
from rollwise.config.schema import AlgorithmSettings, Config
from rollwise.data.dataset import Data
from rollwise.errors import InputError
from rollwise.models.out_of_memory import explaining_out_of_memory
from rollwise.models.sources import find_source
from rollwise.records.format import Row
from rollwise.records.reading import Run
from rollwise.trainer.answers_path import AnswersPath
from rollwise.trainer.heavy_imports import gc_paused
from rollwise.trainer.inputs import open_inputs
from rollwise.trainer.job import Job
from rollwise.trainer.job_data import read_data
from rollwise.trainer.logger import ProgressLogger


def run_evaluation(job: Job, saved: tuple[Run, Path] | None, logger: ProgressLogger, out: Path | None = None) -> Row:
    """Evaluates a run's checkpoint, or else the model that the settings name. The answers are saved in `out`."""
    sources = [each.source for each in (*job.config.data.train, *(job.config.data.eval or ()))]
    answers, saves_answers = None if out is None else AnswersPath(out, sources), out is not None
    needs_score = not (saves_answers and job.config.distills_only)  # the settings will no longer say how the run learns
    job, data = _read(replace(job, config=_for_evaluation(job, saved, logger)), logger, saves_answers)
    with open_inputs(job, data, logger, saved is not None, saves_answers, needs_score) as inputs:
        if not (inputs.scorer.functions or job.config.is_supervised or saves_answers):
            raise InputError(
                "reward.functions is empty, so there is nothing to measure. Name a reward, as reward.functions=exact, "
                "or save the answers unscored with --out answers.jsonl."
            )
        find_source(job.config.model)
        with gc_paused():
            from rollwise.trainer.evaluation_run import evaluate_model

        with explaining_out_of_memory():
            return evaluate_model(job, inputs, saved, answers, logger)


def _for_evaluation(job: Job, saved: tuple[Run, Path] | None, logger: ProgressLogger) -> Config:
    """The job's settings, checked against the run's, and without what only training needs."""
    config = job.config
    if config.data.eval:  # the training prompts are not needed, and may be gone
        config = config.model_copy(update={"data": config.data.model_copy(update={"train": []})})
    require_model_and_data(config)
    if saved is not None:
        run, checkpoint = saved
        if others := [str(c) for c in changed(run.config, config) if c.breaks_resume and c.key.startswith("model.")]:
            raise InputError(
                f"{checkpoint} does not fit {'; '.join(others)}. Leave those settings as the run had them."
            )
        if (
            config.data.eval is None
            and run.config.run.eval_every is None
            and config.data.train == run.config.data.train
        ):
            logger.notice("This run held nothing out, so it may have trained on these prompts. Give data.eval.")

    # Evaluation needs no reference model, and no plug-ins, which may have been passed from Python.
    own_filter = {"filter": "score"} if config.batch.filter_is_plugin else {}
    batch, run_settings = config.batch.model_copy(update=own_filter), config.run.model_copy(update={"callbacks": []})
    algorithm = AlgorithmSettings(loss="sft") if config.is_supervised else AlgorithmSettings()
    return config.model_copy(update={"algorithm": algorithm, "batch": batch, "run": run_settings})


def _read(job: Job, logger: ProgressLogger, saves_answers: bool) -> tuple[Job, Data]:
    """A benchmark may have prompts to sample from, but not the completions that a supervised run was trained on."""
    config = job.config
    try:
        return job, read_data(job, hold_out=True)
    except InputError as error:
        if not (config.is_supervised and config.data.eval and (config.reward.functions or saves_answers)):
            raise
        prompts_only = config.data.model_copy(update={"completion_column": None})
        job = replace(job, config=config.model_copy(update={"algorithm": AlgorithmSettings(), "data": prompts_only}))
        data = read_data(job, hold_out=True)
        assert data.eval is not None
        contents = (data.eval[index].content for index in range(len(data.eval)))
        if any(not isinstance(each, str) and each[-1]["role"] == "assistant" for each in contents):
            raise  # read as prompts, whole chats would show the model their answers
        logger.notice(f"The loss is not measured, because {error}")
        return job, data
