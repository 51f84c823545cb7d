"""Turns a batch of lessons into updates of the policy."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rollwise.algorithm.lessons import Lesson, by_group
from rollwise.algorithm.losses import Tokens, Totals, kl_terms, ratio, step_loss
from rollwise.config.schema import Config
from rollwise.learning import checkpoints
from rollwise.learning.logprobs import LogProbs
from rollwise.learning.measures import Measures
from rollwise.learning.micro_batches import MicroBatch
from rollwise.learning.optimizer import Optimizer, learning_rate
from rollwise.learning.passes import Passes
from rollwise.learning.protocol import Brake, Learned
from rollwise.learning.reference import Reference
from rollwise.learning.server_files import write_adapter
from rollwise.learning.team import Team
from rollwise.learning.weights import PolicyWeights
from rollwise.model.distribution import Distribution
from rollwise.model.memory import Sizes
from rollwise.model.policy import Policy

Proximal = dict[tuple[int, int], Tensor]  # by a lesson's serial and member


class _CutShortError(Exception):
    pass


class Learner:
    """Alone, or as one rank of a team. Every rank is given the whole batch, and takes its share."""

    def __init__(
        self,
        policy: Policy,
        config: Config,
        dtype: torch.dtype,
        sizes: Sizes,
        notify: Callable[[str], None],
        team: Team | None = None,
    ) -> None:
        self.policy, self.network, self.config, self.dtype = policy, policy.network, config, dtype
        self.team = team or Team()
        self.distribution = Distribution.of(config.sampling)
        self.reference: Reference | None = self.team.reference_of(policy) if config.algorithm.kl_coef > 0 else None
        self.optimizer = Optimizer(policy.trained, config.optimizer, self.team)
        self.weights = PolicyWeights(policy, dtype)
        self.passes = Passes(self.network, self.team, sizes, notify)
        self.updates = 0

    def learn(self, lessons: Sequence[Lesson], step: int, brake: Brake) -> Learned:
        if not lessons:
            return Learned({"loss": 0.0, "grad_norm": 0.0, "update_norm": 0.0})
        groups = by_group(lessons)
        count = min(self.config.batch.minibatches, len(groups))
        minibatches = [[lesson for group in groups[index::count] for lesson in group] for index in range(count)]
        updates = minibatches * self.config.batch.passes
        start = self.optimizer.snapshot() if len(updates) > 1 else None

        def end_if_overdue() -> None:
            if brake.overdue:
                raise _CutShortError

        measures, proximal = Measures(), Proximal()
        algorithm = self.config.algorithm
        # The first minibatch's own forward pass gives its proximal log-probs.
        if algorithm.loss != "reinforce" and algorithm.correction != "none":
            for minibatch in minibatches[1:]:
                measures.merge(self.passes.within_memory(partial(self._look, minibatch, proximal, brake.check)))

        lr = learning_rate(self.config.optimizer, step, self.config.run.steps)
        moved, skipped, unreached = 0.0, 0, {lesson.serial for lesson in lessons}
        for index, minibatch in enumerate(updates):
            pause = end_if_overdue if index else brake.check
            try:
                seen = self.passes.within_memory(partial(self._accumulate, minibatch, proximal, index == 0, pause))
            except _CutShortError:
                break
            unreached -= {lesson.serial for lesson in minibatch}
            norm = self.optimizer.gradient_norm()
            if math.isfinite(norm):
                self.updates += 1
                moved = self.optimizer.step(lr, norm)
                measures.merge(seen)
                measures.add("grad_norm", norm)
            else:
                skipped += 1
        self.optimizer.clear_gradients()
        moved = moved if start is None else self.optimizer.distance_from(start)
        return Learned(
            measures.row(self.team) | {"update_norm": moved, "updates/skipped": skipped, "lr": lr}, frozenset(unreached)
        )

    def save(self, folder: Path) -> None:
        checkpoints.write(self.policy.trained, folder, checkpoints.WEIGHTS, self.team)
        checkpoints.write(self.optimizer.state, folder, checkpoints.OPTIMIZER, self.team)

    def load_weights(self, folder: Path) -> None:
        checkpoints.load_into(self.policy.trained, folder, checkpoints.WEIGHTS)

    def load_optimizer(self, folder: Path) -> None:
        checkpoints.load_into(self.optimizer.state, folder, checkpoints.OPTIMIZER)

    def save_adapter(self, folder: Path) -> None:
        write_adapter(folder, self.policy.trained.items(), self.policy.adapter)

    def save_model(self, folder: Path, tokenizer: Any) -> None:
        self.policy.save_model(folder, tokenizer)

    @torch.no_grad()
    def _look(self, lessons: Sequence[Lesson], proximal: Proximal, pause: Callable[[], None]) -> Measures:
        measures = Measures()

        def look(batch: MicroBatch) -> None:
            _remember(batch, self._logprobs(batch).cut, proximal, measures)

        self.passes.run(self._with_gradient(lessons), pause, look, self._logprobs)
        return measures

    def _accumulate(
        self, lessons: Sequence[Lesson], proximal: Proximal, first: bool, pause: Callable[[], None]
    ) -> Measures:
        """Leaves one optimizer step's gradient on the weights."""
        self.optimizer.clear_gradients()
        algorithm, measures, losses = self.config.algorithm, Measures(), []
        totals = Totals.of([lesson.episode.length for lesson in lessons], self.config.sampling.max_new_tokens)

        def add_gradient(batch: MicroBatch) -> None:
            reference, current = self._both_logprobs(batch)
            if first:
                _remember(batch, current.cut.detach(), proximal, measures)
            if algorithm.correction == "none" or algorithm.loss == "reinforce":
                anchor = batch.behaviour
            else:
                anchor = torch.cat([proximal[lesson.serial, lesson.member] for lesson in batch.lessons])
            tokens = Tokens(current.cut, anchor, batch.behaviour, batch.sequence, batch.advantages)
            kl = None if reference is None else kl_terms(current.uncut, reference, algorithm.kl_estimator)
            loss, clipped = step_loss(tokens, kl, totals, algorithm)
            loss.backward()

            losses.append(loss.detach())
            measures.add("entropy", current.entropy)
            measures.add("clip/share", clipped)
            measures.add("ratio/mean", ratio(current.cut.detach(), batch.behaviour))
            if kl is not None:
                measures.add("kl/reference", kl)

        def add_nothing(batch: MicroBatch) -> None:
            _, current = self._both_logprobs(batch)
            current.uncut.backward(torch.zeros_like(current.uncut))

        self.passes.run(self._with_gradient(lessons), pause, add_gradient, add_nothing)
        measures.add("loss", sum(self.team.gathered(float(sum(losses)))))
        return measures

    def _logprobs(self, batch: MicroBatch) -> LogProbs:
        work = partial(batch.logprobs, self.network, self.distribution, self.dtype)
        return self.team.with_weights(self.network, work)

    def _both_logprobs(self, batch: MicroBatch) -> tuple[Tensor | None, LogProbs]:
        """The reference's first, so that its memory is free again, and the adapter back on, for the policy's pass."""
        if self.reference is None:
            return None, self._logprobs(batch)
        work = partial(self.reference.logprobs, batch, self.distribution.temperature, self.dtype)
        reference = self.team.with_weights(self.reference.network, work)
        return reference, self._logprobs(batch)

    def _with_gradient(self, lessons: Sequence[Lesson]) -> Sequence[Lesson]:
        """With no KL term, an episode of no advantage only counts in the totals. One stays, to measure the policy."""
        if self.reference is not None:
            return lessons
        return [lesson for lesson in lessons if lesson.advantage] or lessons[:1]


def _remember(batch: MicroBatch, logprobs: Tensor, proximal: Proximal, measures: Measures) -> None:
    measures.add_mismatch(logprobs, batch.behaviour)
    for lesson, own in zip(batch.lessons, logprobs.split(batch.lengths), strict=True):
        proximal[lesson.serial, lesson.member] = own
