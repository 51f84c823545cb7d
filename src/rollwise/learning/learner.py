"""Turns a batch of lessons into updates of the policy."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwise.algorithm.lessons import Lesson, by_group
from rollwise.algorithm.losses import Tokens, Totals, kl_terms, ratio, step_loss
from rollwise.config.schema import Config
from rollwise.errors import RunError
from rollwise.learning.measures import Measures
from rollwise.learning.micro_batches import MicroBatch, split
from rollwise.learning.optimizer import Optimizer, learning_rate
from rollwise.learning.reference import Reference
from rollwise.learning.weights import PolicyWeights
from rollwise.model.distribution import Distribution
from rollwise.model.memory import Sizes
from rollwise.model.policy import Policy
from rollwise.records.format import Row

Result = TypeVar("Result")
Proximal = dict[tuple[int, int], Tensor]  # by a lesson's serial and member


class Brake(Protocol):
    """How a run that was told to stop reaches the learner."""

    def check(self) -> None:
        """Raises if the run is to stop."""

    @property
    def overdue(self) -> bool:
        """Whether it has waited long enough for the step to end."""


@dataclass(frozen=True)
class Learned:
    metrics: Row
    unreached: frozenset[int] = frozenset()  # serials of the groups that a step cut short did not train on


class _CutShortError(Exception):
    pass


class Learner:
    def __init__(
        self, policy: Policy, config: Config, dtype: torch.dtype, sizes: Sizes, notify: Callable[[str], None]
    ) -> None:
        self.policy, self.network, self.config, self.dtype, self.notify = policy, policy.network, config, dtype, notify
        self.distribution = Distribution(config.sampling.temperature, config.sampling.top_p, config.sampling.top_k)
        self.reference: Reference | None = Reference.of(policy) if config.algorithm.kl_coef > 0 else None
        self.optimizer = Optimizer(policy.trained, config.optimizer)
        self.weights = PolicyWeights(policy, dtype)
        self.token_limit = sizes.micro_batch_tokens
        self.updates = 0  # begun, since this learner was made
        self._in_hand: MicroBatch | None = None
        self.recomputes = False
        if sizes.recompute:
            self._recompute_activations()

    def learn(self, lessons: Sequence[Lesson], step: int, brake: Brake) -> Learned:
        """Until its first update the brake can abandon the step. After that it can only end it early."""
        if not lessons:
            return Learned({"loss": 0.0, "grad_norm": 0.0, "update_norm": 0.0})
        groups = by_group(lessons)
        count = min(self.config.batch.minibatches, len(groups))
        minibatches = [[lesson for group in groups[index::count] for lesson in group] for index in range(count)]
        updates = minibatches * self.config.batch.passes
        start = {name: w.detach().clone() for name, w in self.policy.trained.items()} if len(updates) > 1 else None

        def end_if_overdue() -> None:
            if brake.overdue:
                raise _CutShortError

        measures, proximal = Measures(), Proximal()
        algorithm = self.config.algorithm
        # The first minibatch's own forward pass gives its proximal log-probs.
        if algorithm.loss != "reinforce" and algorithm.correction != "none":
            for minibatch in minibatches[1:]:
                measures.merge(self._within_memory(partial(self._look, minibatch, proximal, brake.check)))

        lr = learning_rate(self.config.optimizer, step, self.config.run.steps)
        moved, skipped, unreached = 0.0, 0, {lesson.serial for lesson in lessons}
        for index, minibatch in enumerate(updates):
            pause = end_if_overdue if index else brake.check
            try:
                seen = self._within_memory(partial(self._accumulate, minibatch, proximal, index == 0, pause))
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
            measures.row() | {"update_norm": moved, "updates/skipped": skipped, "lr": lr}, frozenset(unreached)
        )

    @torch.no_grad()
    def _look(self, lessons: Sequence[Lesson], proximal: Proximal, pause: Callable[[], None]) -> Measures:
        measures = Measures()
        for batch in self._micro_batches(self._with_gradient(lessons), pause):
            _remember(batch, batch.logprobs(self.network, self.distribution, self.dtype).cut, proximal, measures)
        return measures

    def _accumulate(
        self, lessons: Sequence[Lesson], proximal: Proximal, first: bool, pause: Callable[[], None]
    ) -> Measures:
        """Leaves one optimizer step's gradient on the weights."""
        self.optimizer.clear_gradients()
        algorithm, measures, losses = self.config.algorithm, Measures(), []
        totals = Totals.of([lesson.episode.length for lesson in lessons], self.config.sampling.max_new_tokens)
        for batch in self._micro_batches(self._with_gradient(lessons), pause):
            # First, so that its memory is free again, and the adapter back on, before the policy's pass.
            reference = None
            if self.reference is not None:
                reference = self.reference.logprobs(batch, self.distribution.temperature, self.dtype)
            current = batch.logprobs(self.network, self.distribution, self.dtype)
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
        measures.add("loss", torch.stack(losses).sum())
        return measures

    def _with_gradient(self, lessons: Sequence[Lesson]) -> Sequence[Lesson]:
        """With no KL term, an episode of no advantage only counts in the totals. One stays, to measure the policy."""
        if self.reference is not None:
            return lessons
        return [lesson for lesson in lessons if lesson.advantage] or lessons[:1]

    def _micro_batches(self, lessons: Sequence[Lesson], pause: Callable[[], None]) -> Iterator[MicroBatch]:
        for batch in split(lessons, self.network, self.token_limit):
            pause()
            self._in_hand = batch
            yield batch

    def _within_memory(self, work: Callable[[], Result]) -> Result:
        """Tries again with half the micro-batch that failed, and at one episode with recomputed activations."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                pass  # leaving the handler frees the failed pass
            if self._in_hand is not None and len(self._in_hand.lessons) > 1:
                self.token_limit = len(self._in_hand.pack.tokens) // 2
                self.notify(f"Out of memory: trying again with micro-batches of {self.token_limit} tokens.")
            elif not self.recomputes:
                self._recompute_activations()
                self.notify("Out of memory: trying again with recomputed activations.")
            else:
                self.optimizer.clear_gradients()
                raise RunError(
                    "Out of memory with one episode at a time. Lower sampling.max_new_tokens or use model.lora."
                )

    def _recompute_activations(self) -> None:
        # transformers' own switch works only in training mode, which would turn dropout on.
        self.recomputes = True
        for layer in self.network.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


def _remember(batch: MicroBatch, logprobs: Tensor, proximal: Proximal, measures: Measures) -> None:
    measures.add_mismatch(logprobs, batch.behaviour)
    for lesson, own in zip(batch.lessons, logprobs.split(batch.lengths), strict=True):
        proximal[lesson.serial, lesson.member] = own
