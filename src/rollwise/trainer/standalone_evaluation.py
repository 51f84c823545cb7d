"""`rollwise eval`: loads a model or a checkpoint outside a run, and evaluates it."""

from dataclasses import replace
from pathlib import Path

from rollwise.config.changes import changed
from rollwise.config.checks import require_model_and_data
from rollwise.config.schema import AlgorithmSettings, Config, DataSettings
from rollwise.data.dataset import load_data
from rollwise.diagnosis.remedies import UNKNOWN_RANGE
from rollwise.errors import InputError
from rollwise.learner.checkpoints import read_position
from rollwise.records.format import Row
from rollwise.records.reading import Run
from rollwise.rollout.right_and_wrong import reward_ranges
from rollwise.trainer.answers_file import AnswersFile
from rollwise.trainer.evaluation import evaluate_with_ranges
from rollwise.trainer.header import seen_rewards
from rollwise.trainer.held_out_loss import held_out_loss
from rollwise.trainer.job import Job
from rollwise.trainer.job_data import sees_images
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.resuming import date_of
from rollwise.trainer.task import open_task
from rollwise.trainer.wiring import explaining_out_of_memory, load_components


def run_evaluation(job: Job, saved: tuple[Run, Path] | None, logger: ProgressLogger, out: Path | None = None) -> Row:
    """Evaluates a run's checkpoint, or else the model that the settings name. The answers are saved in `out`."""
    run, checkpoint = saved or (None, None)
    sources = [each.source for each in (*job.config.data.train, *(job.config.data.eval or ()))]
    answers = None if out is None else AnswersFile(out, sources)
    config = _for_evaluation(job, saved, logger, saves_answers=answers is not None)
    needs_score = answers is None or not job.config.distills_only  # `config` no longer says how the run learns
    job, resuming = replace(job, config=config), run is not None
    with (
        open_task(
            job, logger, True, date_of(run), resuming, saves_answers=answers is not None, needs_score=needs_score
        ) as task,
        explaining_out_of_memory(),
    ):
        config, row = task.config, Row()
        if not (task.scorer.functions or task.encoder or answers):
            raise InputError(
                "reward.functions is empty, so there is nothing to measure. Name a reward, as reward.functions=exact, "
                "or save the answers unscored with --out answers.jsonl."
            )
        components = load_components(config, task, run, logger, learns=False, folder=checkpoint)
        if checkpoint is not None:
            logger.notice(f"Evaluating {checkpoint}.")
            components.learner.load_weights(checkpoint)
        assert task.held_out is not None
        if task.encoder is not None:
            row = held_out_loss(components.learner, task.held_out, task.encoder, config.eval.max_prompts)
        if not task.samples:
            return row
        if checkpoint is not None:
            components.generator.sampler.update(components.learner.weights, version=0)
        seen = seen_rewards(run, read_position(checkpoint), job, task) if run and checkpoint else {}
        ranges = reward_ranges(components.generator, seen)
        row |= evaluate_with_ranges(
            components.generator, task.held_out, config, ranges, lambda: None, answers.add if answers else None
        )
    if answers is not None:
        logger.notice(f"Saved {answers.write(ranges):,} answers in {out}.")
    if "eval/score" in row and "eval/pass@1" not in row:
        logger.notice(f"There is no pass@k. {UNKNOWN_RANGE}")
    elif ranges.is_assumed:
        logger.notice(f"pass@k assumes that the rewards run from 0 to 1. {UNKNOWN_RANGE}")
    return row


def _for_evaluation(job: Job, saved: tuple[Run, Path] | None, logger: ProgressLogger, saves_answers: bool) -> Config:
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

    data, supervised = config.data, config.is_supervised
    if supervised and data.eval and (config.reward.functions or saves_answers):
        prompts_only = data.model_copy(update={"completion_column": None})
        if reason := _why_no_loss(data, prompts_only, job):
            logger.notice(f"The loss is not measured, because {reason}")
            data, supervised = prompts_only, False

    # Evaluation needs no reference model, and no plug-ins, which may have been passed from Python.
    own_filter = {"filter": "score"} if config.batch.filter_is_plugin else {}
    batch, run_settings = config.batch.model_copy(update=own_filter), config.run.model_copy(update={"callbacks": []})
    algorithm = AlgorithmSettings(loss="sft") if supervised else AlgorithmSettings()
    return config.model_copy(update={"algorithm": algorithm, "batch": batch, "run": run_settings, "data": data})


def _why_no_loss(data: DataSettings, prompts_only: DataSettings, job: Job) -> str | None:
    """A benchmark may have prompts to sample from, but not the completions that a supervised run was trained on."""
    try:
        load_data(data, hold_out=True, given=job.data, supervised=True, sees_images=sees_images(job.config))
    except InputError as error:
        prompts = load_data(prompts_only, hold_out=True, given=job.data, sees_images=sees_images(job.config)).eval
        assert prompts is not None
        contents = (prompts[index].content for index in range(len(prompts)))
        if any(not isinstance(each, str) and each[-1]["role"] == "assistant" for each in contents):
            raise  # read as prompts, whole chats would show the model their answers
        return str(error)
    return None
