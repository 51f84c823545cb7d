"""Samples and scores a few groups, and times a step on them, to say whether a run is worth starting."""

import time
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from shlex import quote
from statistics import fmean

from rollwise.algorithms.group_filter import Selection, select
from rollwise.algorithms.samples import make_samples
from rollwise.config.schema import Config
from rollwise.data.dataset import load_data
from rollwise.diagnosis.format_check import MAX_PROMPTS, Attempt, FormatCheck, Reply, check_format, not_checked
from rollwise.diagnosis.probe import Probe, assess, with_audit
from rollwise.diagnosis.room import LongerSample, limit_above
from rollwise.diagnosis.warm_start import WarmStart, warm_start
from rollwise.episodes import Episode, Grade, Group, Prompt, Sample, Score, Stop
from rollwise.errors import InputError
from rollwise.rewards.ranges import RewardRanges
from rollwise.rollout.collector import GroupBatch
from rollwise.rollout.group_records import group_records
from rollwise.rollout.right_and_wrong import mark_right, reward_ranges, scores_of
from rollwise.rollout.transcripts import is_blank
from rollwise.trainer.auditing import audit_for_probe
from rollwise.trainer.inputs import Inputs
from rollwise.trainer.job import Job
from rollwise.trainer.job_data import sees_images
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.probe_sampling import ProbeSampler
from rollwise.trainer.prompt_lengths import context_of, fit_prompts
from rollwise.trainer.signals import Interrupt
from rollwise.trainer.task import Task, load_task
from rollwise.trainer.wiring import Components, load_components, plan_model

_EXTRA_TIME = 0.25  # as a share of the time for sampling: what the timed update may take, and so may re-scoring
_MIN_RESCORING_S = 10


def probe_model(
    job: Job,
    inputs: Inputs,
    as_rl: Config,
    count: int,
    logger: ProgressLogger,
    seconds: float | None,
    rescore: bool | None,
    arguments: Sequence[str] | None,
) -> Probe:
    task = _task_for_rl(inputs, as_rl, logger)
    config = task.config
    components = load_components(task, plan_model(task, None, logger, learns=True), logger)
    sampler = ProbeSampler(task, components.generator, logger, seconds)
    groups = sampler.groups(count)
    limit, longer, abandoned = sampler.longer(groups) or (0, [], 0)

    ranges = reward_ranges(components.generator, {})
    selections = [select(group, config, task.plugins.group_filter) for group in groups]
    estimated = make_samples(selections, task.plugins.estimator, config)
    selections = mark_right(selections, ranges, config)
    # What is scored from here on must not change which of the sampled answers count as right.
    trial_ranges = reward_ranges(components.generator, ranges.seen)
    longer_selections = mark_right([select(group, config, None) for group in longer], trial_ranges, config)

    # The update changes the weights, so it comes after all sampling. It takes about as long as sampling did.
    affordable = _EXTRA_TIME * sampler.seconds * len(groups) / sampler.groups_seconds
    timed = groups[: max(1, int(min(config.batch.groups, affordable)))]
    learned, learn_seconds = _time_update(components, timed, logger)

    rescorer = _Rescorer(task, trial_ranges, max(_EXTRA_TIME * sampler.seconds, _MIN_RESCORING_S))
    attempts = _attempts([*selections, *longer_selections])
    probe = assess(
        config,
        group_records(GroupBatch(0, selections), estimated, config),
        dtype=components.compute.dtype,
        range_metrics=ranges.metrics(score.parts for group in groups for score in scores_of(group)),
        mismatch_kl=learned.get("mismatch/kl"),
        prob_gap=learned.get("mismatch/prob_gap"),
        empty_score=_empty_score(task, groups, rescorer),
        sample_seconds=sampler.groups_seconds,
        learn_seconds_per_group=learn_seconds / len(timed),
        longer=LongerSample(limit, group_records(GroupBatch(0, longer_selections), [], config), abandoned)
        if limit
        else None,
        check_format=partial(_check_format, task, attempts, rescorer, rescore, logger),
        advise=partial(_warm_start, job, task, arguments),
        groups_asked=count,
        empty_share=fmean(is_blank(episode) for group in groups for episode in group.episodes),
    )
    return with_audit(probe, audit_for_probe(config, task.train, task.scorer, task.reply_ids, rescore))


def _task_for_rl(inputs: Inputs, as_rl: Config, logger: ProgressLogger) -> Task:
    task, config = load_task(inputs, logger), inputs.config
    if not config.is_supervised:
        return task
    limit, context = config.sampling.max_new_tokens, context_of(task.model_config)
    train, longest = fit_prompts(task.train, task.chat, config.data, context, limit, logger.notice)
    return replace(task, config=as_rl, train=train, longest=longest + limit)


def _time_update(components: Components, groups: list[Group], logger: ProgressLogger) -> tuple[dict[str, float], float]:
    """Advantages of +1 and -1 give the time and the mismatch even for a task whose groups are all flat."""
    logger.notice("Timing an update.")
    samples = [
        Sample.of(episode, (-1.0) ** member, group.serial, member)
        for group in groups
        for member, episode in enumerate(group.episodes)
    ]
    components.generator.sampler.sleep()
    began = time.perf_counter()
    learned = components.learner.learn(samples, 1, Interrupt()).metrics
    return learned, time.perf_counter() - began


class _Rescorer:
    """Scores text as if the model had written it. All its calls together wait for at most `seconds`."""

    def __init__(self, task: Task, ranges: RewardRanges, seconds: float) -> None:
        self._task, self._ranges, self._deadline = task, ranges, time.monotonic() + seconds

    def __call__(self, replies: list[Reply]) -> list[Score | None]:
        # One at a time, as a function that raises on one reply fails every reply of that call.
        futures = [
            self._task.scorer.submit(prompt, [self._episode(prompt, text)], step=0, seed=seed)
            for seed, (prompt, text) in enumerate(replies)
        ]
        wait(futures, max(0.0, self._deadline - time.monotonic()))
        grades = [None if future.cancel() else future.result()[0] for future in futures]
        scores = [grade.score if isinstance(grade, Grade) else None for grade in grades]
        self._ranges.observe(score.parts for score in scores if score)
        return [score and replace(score, right=self._ranges.is_right(score.parts)) for score in scores]

    def _episode(self, prompt: Prompt, text: str) -> Episode:
        chat = self._task.chat
        ids = tuple(self._task.reply_ids(text))
        count = len(ids)
        return Episode(chat.encode(prompt.content), ids, (0.0,) * count, (0,) * count, (True,) * count, Stop.EOS, text)


def _empty_score(task: Task, groups: list[Group], rescorer: _Rescorer) -> float | None:
    if task.env_setup is not None:
        return None  # an empty answer has no meaning without running the environment
    scores = [score.total for score in rescorer([(group.prompt, "") for group in groups]) if score]
    return fmean(scores) if scores else None


def _attempts(selections: list[Selection]) -> list[Attempt]:
    """For each prompt, an answer that is not right: a finished one if there is any."""
    by_serial: dict[int, Attempt] = {}
    for group in (selection.group for selection in selections):
        for episode, grade in zip(group.episodes, group.grades, strict=True):
            known = by_serial.get(group.serial)
            if isinstance(grade, Grade) and not grade.score.right and not (known and known.finished):
                by_serial[group.serial] = Attempt(group.prompt, episode.text, not episode.stop.cut_off)
    return sorted(by_serial.values(), key=lambda attempt: not attempt.finished)[:MAX_PROMPTS]


def _check_format(
    task: Task, attempts: list[Attempt], rescorer: _Rescorer, rescore: bool | None, logger: ProgressLogger, floor: float
) -> FormatCheck:
    config = task.config
    if task.env_setup is not None:
        return not_checked("a reply cannot be scored without running the tools, the environment or the agent")
    if rescore is False:
        return not_checked("--no-rescore was given")
    if rescore is None and any(function.name == "judge" for function in config.reward.functions):
        return not_checked("the test makes up to a few hundred more calls to the judge, so it needs --rescore")
    logger.notice("Scoring the data's columns as replies, and parts of the answers.")
    return check_format(attempts, rescorer, floor + config.batch.min_std, config.data.completion_column)


def _warm_start(job: Job, task: Task, arguments: Sequence[str] | None, checked: FormatCheck) -> WarmStart | None:
    if not (checked.reference and checked.reference.earns_reward):
        return None
    config, column = job.config, checked.reference.column
    if config.is_supervised:
        setting = f" and data.completion_column={quote(column)}" if column else ""
        return WarmStart([], f"train with these settings{setting}, and then probe with that run as model.name")
    longest = max(len(task.reply_ids(text)) - 1 for text in checked.reference_texts)
    fits = longest < task.config.sampling.max_new_tokens
    changes = {} if fits else {"sampling.max_new_tokens": limit_above(2 * longest)}
    return warm_start(config, arguments, changes, _supervised_data_changes(job, column))


def _supervised_data_changes(job: Job, column: str | None) -> dict[str, object]:
    """The fewest changes with which the data loads. Some rows, or all of data.eval, may have no completion."""
    named = {"completion_column": column} if column else {}
    hold_out = job.config.run.eval_every is not None
    fixes: list[dict[str, str | None]] = [{}, {"bad_rows": "drop"}, {"eval": None}, {"bad_rows": "drop", "eval": None}]

    def loads(fix: dict[str, str | None]) -> bool:
        try:
            load_data(
                job.config.data.model_copy(update=named | fix),
                hold_out=hold_out,
                given=job.data,
                supervised=True,
                sees_images=sees_images(job.config),
            )
        except InputError:
            return False
        return True

    return {f"data.{name}": value for name, value in (named | next(filter(loads, fixes), {})).items()}
