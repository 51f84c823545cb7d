"""Loads a model or a checkpoint outside a run, and evaluates it."""

from pathlib import Path

from rollwise.diagnosis.remedies import UNKNOWN_RANGE
from rollwise.learner.checkpoints import WEIGHTS, read_position, verify
from rollwise.records.format import Row
from rollwise.records.reading import Run
from rollwise.rollout.right_and_wrong import reward_ranges
from rollwise.trainer.answers_file import AnswersFile
from rollwise.trainer.answers_path import AnswersPath
from rollwise.trainer.evaluation import evaluate_with_ranges
from rollwise.trainer.header import seen_rewards
from rollwise.trainer.held_out_loss import held_out_loss
from rollwise.trainer.inputs import Inputs
from rollwise.trainer.job import Job
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.resuming import date_of
from rollwise.trainer.task import load_task
from rollwise.trainer.wiring import load_components, plan_model


def evaluate_model(
    job: Job, inputs: Inputs, saved: tuple[Run, Path] | None, out: AnswersPath | None, logger: ProgressLogger
) -> Row:
    run, checkpoint = saved or (None, None)
    task, answers = load_task(inputs, logger, date_of(run)), None if out is None else AnswersFile(out)
    config, row = task.config, Row()
    planned = plan_model(task, run, logger, learns=False, folder=checkpoint)
    if checkpoint is not None:
        verify(checkpoint, [WEIGHTS])
    components = load_components(task, planned, logger)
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
    if answers is not None and out is not None:
        logger.notice(f"Saved {answers.write(ranges):,} answers in {out.given}.")
    if "eval/score" in row and "eval/pass@1" not in row:
        logger.notice(f"There is no pass@k. {UNKNOWN_RANGE}")
    elif ranges.is_assumed:
        logger.notice(f"pass@k assumes that the rewards run from 0 to 1. {UNKNOWN_RANGE}")
    return row
