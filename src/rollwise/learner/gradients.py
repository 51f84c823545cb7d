"""Computes the gradient of one optimizer step: forward passes, the loss, and backward passes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from rollwise.algorithms.objective import Denominators, Objective, PolicyGradient, kl_estimate
from rollwise.algorithms.tokens import Tokens, ratio
from rollwise.episodes import Sample
from rollwise.errors import PluginError
from rollwise.learner.accumulation import MicroBatchRunner
from rollwise.learner.logprobs import LogProbs
from rollwise.learner.metrics import Metrics
from rollwise.learner.micro_batches import MicroBatch
from rollwise.learner.reference import Reference
from rollwise.models.distribution import Distribution

BySample = dict[tuple[int, int], Tensor]  # `[trained tokens]` for each sample's group and member
Check = Callable[[], None]  # called between micro-batches; it raises to stop


@dataclass
class _WholeBatchGradient:
    """The gradient of a loss that was given all of an optimizer step's tokens at once."""

    logprobs: BySample = field(default_factory=dict)
    entropy: BySample = field(default_factory=dict)


class GradientComputer:
    """Every rank is given all the samples, and computes on its own share."""

    def __init__(
        self,
        runner: MicroBatchRunner,
        objective: Objective,
        reference: Reference | None,
        distribution: Distribution,
        dtype: torch.dtype,
        max_length: int,
    ) -> None:
        self.runner, self.network, self.dp_group = runner, runner.network, runner.dp_group
        self.objective, self.reference = objective, reference
        self.distribution, self.dtype, self.max_length = distribution, dtype, max_length
        self._warnings: set[str] = set()

    @torch.no_grad()
    def record_old_logprobs(self, samples: Sequence[Sample], old_logprobs: BySample, check: Check) -> Metrics:
        """Fills in `old_logprobs` with a forward pass, and returns the `mismatch/*` metrics."""
        metrics = Metrics()

        def record(batch: MicroBatch) -> None:
            _record_old(batch, self._forward(batch), old_logprobs, metrics)

        self.runner.run(self._samples_with_gradient(samples), check, record, self._forward)
        return metrics

    def accumulate(self, samples: Sequence[Sample], old_logprobs: BySample, is_first: bool, check: Check) -> Metrics:
        """Adds the gradient to the weights' `.grad`. A batch's first optimizer step also records the old log-probs."""
        metrics, losses, errors = Metrics(), list[Tensor](), list[PluginError]()
        denominators = Denominators.of([sample.length for sample in samples], self.max_length)

        def add(result: PolicyGradient) -> None:
            losses.append(result.loss)
            metrics.add_all(result.metrics)
            if result.warning and result.warning not in self._warnings:
                self._warnings.add(result.warning)
                self.runner.notify(result.warning)

        whole = None
        if self.objective.loss.needs.whole_batch and not self.runner.fits_one_micro_batch(samples):
            result, whole = self._whole_batch_gradient(samples, old_logprobs, is_first, denominators, check)
            if self.dp_group.rank == 0:
                add(result)

        def forward_backward(batch: MicroBatch) -> None:
            reference_logprobs, current = self._reference_and_policy(batch)
            if is_first:
                _record_old(batch, current, old_logprobs, metrics)
            tokens = self._tokens(batch, current.filtered.detach(), current.entropy.detach(), old_logprobs)
            if whole is not None:
                d_logprobs = _joined(batch, whole.logprobs)
                d_entropy = _joined(batch, whole.entropy) if whole.entropy else None
            else:
                try:
                    result = self.objective.policy_gradient(tokens, denominators)
                except PluginError as error:
                    errors.append(error)
                    _backward_zeros(current)  # the other ranks are waiting for this one's backward pass
                    return
                d_logprobs, d_entropy = result.d_logprobs, result.d_entropy
                add(result)

            outputs = [(current.filtered, d_logprobs)]
            if d_entropy is not None:
                outputs.append((current.entropy, d_entropy))
            if reference_logprobs is not None:
                settings = self.objective.settings
                kl = kl_estimate(current.unfiltered, reference_logprobs, settings.kl_estimator)
                kl_loss = self.objective.aggregate(settings.kl_coef * kl, tokens, denominators)
                outputs.append((kl_loss, torch.ones_like(kl_loss)))
                losses.append(kl_loss.detach())
                metrics.add("kl/reference", kl)
            torch.autograd.backward([output for output, _ in outputs], [gradient for _, gradient in outputs])
            metrics.add("entropy", tokens.entropy)
            if batch.sampler_logprobs is not None:
                metrics.add("ratio/mean", ratio(tokens.logprobs, batch.sampler_logprobs))

        def check_all() -> None:
            self._raise_together(errors)
            check()

        def idle(batch: MicroBatch) -> None:
            _backward_zeros(self._reference_and_policy(batch)[1])

        self.runner.run(self._samples_with_gradient(samples), check_all, forward_backward, idle)
        self._raise_together(errors)
        metrics.add("loss", sum(self.dp_group.all_gather(float(sum(losses)))))
        return metrics

    @torch.no_grad()
    def _whole_batch_gradient(
        self,
        samples: Sequence[Sample],
        old_logprobs: BySample,
        is_first: bool,
        denominators: Denominators,
        check: Check,
    ) -> tuple[PolicyGradient, _WholeBatchGradient]:
        """Costs one more forward pass, which finds every token's log-prob and entropy. Each rank runs the loss."""
        own: BySample = {}  # `[3, trained tokens]`

        def record(batch: MicroBatch) -> None:
            current = self._forward(batch)
            has_old = self.objective.needs_old_logprobs and not is_first
            old = _joined(batch, old_logprobs) if has_old else current.filtered
            own.update(_split(batch, torch.stack([current.filtered, current.entropy, old]).cpu()))

        self.runner.run(samples, check, record, self._forward)
        batch = MicroBatch(samples, self.network.device)
        everyone = {key: values for rank in self.dp_group.all_gather(own) for key, values in rank.items()}
        logprobs, entropy, old = _joined(batch, everyone).to(self.network.device)
        errors = []
        try:
            tokens = self._tokens(batch, logprobs, entropy, _split(batch, old))
            result = self.objective.policy_gradient(tokens, denominators)
        except PluginError as error:
            errors.append(error)
        self._raise_together(errors)
        d_entropy = {} if result.d_entropy is None else _split(batch, result.d_entropy)
        return result, _WholeBatchGradient(_split(batch, result.d_logprobs), d_entropy)

    def _tokens(self, batch: MicroBatch, logprobs: Tensor, entropy: Tensor, old_logprobs: BySample) -> Tokens:
        old = _joined(batch, old_logprobs) if self.objective.needs_old_logprobs else None
        sampler = batch.sampler_logprobs
        if sampler is None:  # fixed text, as in SFT, was not sampled, so its importance weight is 1
            sampler = logprobs if old is None else old
        return Tokens(logprobs, entropy, sampler if old is None else old, sampler, batch.advantages, batch.sequence)

    def _forward(self, batch: MicroBatch) -> LogProbs:
        work = partial(batch.logprobs, self.network, self.distribution, self.dtype, self.objective.needs_entropy)
        return self.dp_group.with_weights(self.network, work)

    def _reference_and_policy(self, batch: MicroBatch) -> tuple[Tensor | None, LogProbs]:
        """The reference runs first, so that its memory is free again, and the adapter back on, for the policy."""
        if self.reference is None:
            return None, self._forward(batch)
        work = partial(self.reference.logprobs, batch, self.distribution.temperature, self.dtype)
        return self.dp_group.with_weights(self.reference.network, work), self._forward(batch)

    def _samples_with_gradient(self, samples: Sequence[Sample]) -> Sequence[Sample]:
        """Leaves out zero-advantage samples, if they have no gradient. If all are, one is kept for the metrics."""
        if self.objective.keeps_zero_advantage:
            return samples
        return [sample for sample in samples if any(sample.advantages)] or samples[:1]

    def _raise_together(self, errors: list[PluginError]) -> None:
        """If a user's loss failed on any rank, all ranks raise, and so can still save a checkpoint together."""
        if not self.objective.loss.built_in:
            messages = [message for rank in self.dp_group.all_gather(list(map(str, errors))) for message in rank]
            if messages:
                raise errors[0] if errors else PluginError(messages[0])


def _backward_zeros(current: LogProbs) -> None:
    current.unfiltered.backward(torch.zeros_like(current.unfiltered))


def _record_old(batch: MicroBatch, current: LogProbs, old_logprobs: BySample, metrics: Metrics) -> None:
    logprobs = current.filtered.detach()
    if current.routes is not None and (sampled := batch.sampler_routes) is not None:
        metrics.add("mismatch/routing", (current.routes != sampled).float().mean(1))
    if batch.sampler_logprobs is not None:
        metrics.add_mismatch(logprobs, batch.sampler_logprobs)
    old_logprobs.update(_split(batch, logprobs))


def _split(batch: MicroBatch, values: Tensor) -> BySample:
    pieces = values.split(batch.lengths, dim=-1)
    return {(sample.group, sample.member): piece for sample, piece in zip(batch.samples, pieces, strict=True)}


def _joined(batch: MicroBatch, values: BySample) -> Tensor:
    return torch.cat([values[sample.group, sample.member] for sample in batch.samples], dim=-1)
