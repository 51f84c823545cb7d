"""The probe's sampling, which reports its progress and keeps to a time limit."""

import math
import time
from contextlib import suppress
from dataclasses import replace
from statistics import fmean

from rollwise.diagnosis.room import longer_limit
from rollwise.diagnosis.thresholds import CUT_OFF
from rollwise.episodes import Group, Stop
from rollwise.errors import RunError
from rollwise.rollout.generator import GroupGenerator, PendingGroup, derive_seed, training_params
from rollwise.trainer.logger import ProgressLogger
from rollwise.trainer.probing import MIN_GROUPS
from rollwise.trainer.prompt_lengths import context_of
from rollwise.trainer.task import Task

DEFAULT_SECONDS = 120
_FIRST_GROUPS = 4
_PROGRESS_S = 10
_LONGER_ANSWERS = (32, 128)  # the fewest and the most to sample with a higher limit
_USING_THE_ROOM = 24  # how many of them should outgrow the usual limit


class _OutOfTimeError(Exception):
    pass


class ProbeSampler:
    """Samples in rounds, each as large as the time left allows.

    If all groups began at once, only those with short answers would be done in time, and they are no fair sample.
    """

    def __init__(self, task: Task, generator: GroupGenerator, logger: ProgressLogger, seconds: float | None) -> None:
        """With no `seconds`, it takes the default, and overruns that if it needs to for its first groups."""
        self._task, self._generator, self._logger = task, generator, logger
        self.seconds, self._may_overrun = seconds or DEFAULT_SECONDS, seconds is None
        self._began, self._reported = time.monotonic(), 0.0
        self.groups_seconds = 0.0  # what the groups that `groups` returned took

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._began

    def groups(self, count: int) -> list[Group]:
        sampling = self._task.config.sampling
        self._logger.notice(f"Sampling {count} groups of {sampling.group_size}, for up to {self.seconds:g} s.")
        started: list[PendingGroup] = []
        groups: list[Group] = []
        size = min(count, _FIRST_GROUPS)
        while size > 0:
            serials = range(len(started), len(started) + size)
            started += [self._start(serial, serial, sampling.group_size, sampling.max_new_tokens) for serial in serials]
            done = self._wait(started, count * sampling.group_size, MIN_GROUPS if self._may_overrun else 0)
            if len(done) == len(started) or not groups:
                groups, self.groups_seconds = done, self._elapsed
            if len(done) < len(started):
                break
            budget = self.seconds / 2 if _cut_off(groups) > CUT_OFF.normal else self.seconds  # the rest is for `longer`
            affordable = (budget - self._elapsed) * len(groups) / self._elapsed
            size = int(min(count - len(groups), affordable))
        if len(groups) < MIN_GROUPS:
            raise RunError(
                f"Fewer than {MIN_GROUPS} groups were sampled and scored in {self.seconds:g} s, which is too few for a "
                "verdict. Raise --seconds, or lower sampling.max_new_tokens."
            )
        self._logger.notice(f"Sampled {len(groups)} of {count} groups in {self._elapsed:.0f} s.")
        return groups

    def longer(self, groups: list[Group]) -> tuple[int, list[Group], int] | None:
        """A higher limit, single answers to the same prompts with it, and how many more ran out of time."""
        task, cut_off = self._task, _cut_off(groups)
        usual, limit = task.config.sampling.max_new_tokens, longer_limit(task.config)
        if context := context_of(task.model_config):
            limit = min(limit, context - (task.longest - usual))
        if cut_off <= CUT_OFF.normal or limit < 2 * usual or self._elapsed >= self.seconds:
            return None
        self._logger.notice(f"{cut_off:.0%} were cut off. Sampling some again with up to {limit} tokens.")
        count = min(max(math.ceil(_USING_THE_ROOM / cut_off), _LONGER_ANSWERS[0]), _LONGER_ANSWERS[1])
        started = [self._start(groups[draw % len(groups)].serial, draw, 1, limit) for draw in range(count)]
        done = self._wait(started, count, 0)
        return limit, done, count - len(done)

    def _start(self, serial: int, draw: int, size: int, limit: int) -> PendingGroup:
        config = self._task.config
        options, seed = replace(training_params(config.sampling), max_new_tokens=limit), config.run.seed
        prompt = self._task.train.at(serial, seed)
        return self._generator.start(serial, prompt, size, options, derive_seed(seed, "probe", draw, limit))

    def _wait(self, started: list[PendingGroup], answers: int, at_least: int) -> list[Group]:
        """The groups that are done when all are, or when time has run out and `at_least` are."""

        def check() -> None:
            if self._elapsed >= self.seconds and sum(each.done for each in started) >= at_least:
                raise _OutOfTimeError
            if self._elapsed >= self._reported + _PROGRESS_S:
                self._reported = self._elapsed
                ended = sum(len(each.episodes) for each in started)
                self._logger.notice(f"{ended} of {answers} answers, after {self._elapsed:.0f} of {self.seconds:g} s.")

        with suppress(_OutOfTimeError):
            return self._generator.wait_for_all(started, check, need_score=False)
        return [self._generator.result(each) for each in started if each.done]


def _cut_off(groups: list[Group]) -> float:
    return fmean(episode.stop is Stop.LENGTH for group in groups for episode in group.episodes)
