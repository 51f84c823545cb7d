"""Log-probs and entropy from hidden states, and their gradients, without ever holding all the logits."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollwise.kernels.cuda.logprobs import HeadLogProbs, Options
from rollwise.kernels.fused_ops import softmax_
from rollwise.kernels.lm_head import head_backward, head_forward
from rollwise.kernels.matmul import operand
from rollwise.kernels.packing import Indices
from rollwise.kernels.projections import accumulate_grad
from rollwise.kernels.stochastic_rounding import cast_weight
from rollwise.kernels.transfers import to_device
from rollwise.models.distribution import Distribution
from rollwise.models.memory_plan import LOGITS_PER_CHUNK, SAVED_LOGIT_CHUNKS
from rollwise.models.network import LogitTransform


@dataclass(frozen=True)
class LogProbs:
    """Each is `[trained tokens]`."""

    filtered: Tensor  # after top-p and top-k, as in the sampler
    unfiltered: Tensor  # before them, for the KL term
    entropy: Tensor  # of the unfiltered distribution; it has a gradient only with `Targets.entropy_grad`
    routes: Tensor | None = None  # `[trained tokens, layers]`, a hash of the experts that each prediction used


@dataclass(frozen=True)
class Targets:
    """The hidden state `rows[i]` predicts `tokens[i]`. A state may predict several tokens, in a shared prefix."""

    rows: Indices  # `[trained tokens]`, indexes into the hidden states; on the host, so that chunking needs no sync
    tokens: Tensor  # `[trained tokens]`, token ids
    distribution: Distribution
    transform: LogitTransform
    dtype: torch.dtype  # of the head's matmuls
    entropy_grad: bool = False

    def chunk_rows(self, vocabulary: int) -> int:
        return max(1, LOGITS_PER_CHUNK[self.tokens.device.type] // vocabulary)

    def chunks(self, rows: int, vocabulary: int) -> list[tuple[slice, Tensor, Tensor]]:
        """For each chunk of hidden states: its slice, the indexes of its targets, and their rows within it."""
        size, order = self.chunk_rows(vocabulary), np.argsort(self.rows, kind="stable")
        starts = range(0, rows, size)
        counts = np.bincount(self.rows // size, minlength=len(starts)).tolist()
        tables = to_device(np.stack([order, self.rows[order] % size]), self.tokens.device).split(counts, 1)
        return [(slice(start, start + size), table[0], table[1]) for start, table in zip(starts, tables, strict=True)]


def token_logprobs(states: Tensor, head: torch.nn.Linear | None, targets: Targets) -> LogProbs:
    """`states` are hidden states `[rows, hidden]`. If `head` is None, they are logits `[rows, vocab]`.

    The backward pass adds the head's gradient straight to its `.grad`.
    """
    weight, bias = (None, None) if head is None else (head.weight, head.bias)
    with torch.autocast(states.device.type, enabled=False):
        with_triton = _with_triton(states, weight, bias, targets)
        return with_triton or LogProbs(*_ChunkedLogProbs.apply(states, weight, bias, targets))


def _with_triton(states: Tensor, weight: Tensor | None, bias: Tensor | None, targets: Targets) -> LogProbs | None:
    """None without the kernels, and under top-p or top-k, which need all of a row's probabilities."""
    vocabulary, dtype = (states.shape[1], states.dtype) if weight is None else (len(weight), targets.dtype)
    transform, distribution = targets.transform, targets.distribution
    chunking = targets.chunk_rows(vocabulary), SAVED_LOGIT_CHUNKS * 4 // dtype.itemsize  # the plan counts float32
    options = Options(dtype, transform.scale, transform.cap, distribution.temperature, *chunking)
    if distribution.is_filtered or not HeadLogProbs.works(states.device, vocabulary, options):
        return None
    logprobs, entropy = HeadLogProbs.apply(states, weight, bias, targets.rows, targets.tokens, options)
    return LogProbs(logprobs, logprobs, entropy if targets.entropy_grad else entropy.detach())


def _logits(states: Tensor, weight: Tensor | None, bias: Tensor | None, targets: Targets) -> Tensor:
    """`[rows, vocab]` in float32, at the sampling temperature. The caller may overwrite them."""
    if weight is None:
        logits = states.to(torch.float32, copy=True)
    else:
        logits = head_forward(states.to(targets.dtype), weight, bias)
    targets.transform.apply_(logits)
    return logits if targets.distribution.temperature == 1 else logits.div_(targets.distribution.temperature)


def _kept_mass(probabilities: Tensor, kept: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """The probability that top-p and top-k leave. It includes the sampled token, which rounding may exclude.

    `probabilities` and the mask `kept` are `[rows, vocab]`. `rows`, `tokens` and the result are `[targets]`.
    """
    return (probabilities * kept).sum(-1)[rows] + probabilities[rows, tokens] * ~kept[rows, tokens]


class _ChunkedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor | None, bias: Tensor | None, targets: Targets
    ) -> tuple[Tensor, Tensor, Tensor]:
        distribution = targets.distribution
        filtered, unfiltered, entropy = (states.new_empty(len(targets.rows), dtype=torch.float32) for _ in range(3))
        ctx.head = weight, bias
        weight = None if weight is None else operand(weight, targets.dtype)
        bias = None if bias is None else cast_weight(bias, targets.dtype)
        ctx.chunks = targets.chunks(len(states), states.shape[1] if weight is None else len(weight))
        ctx.targets, ctx.probabilities = targets, {}
        for span, indexes, rows in ctx.chunks:
            tokens, logits = targets.tokens[indexes], _logits(states[span], weight, bias, targets)
            chosen, probabilities = logits[rows, tokens], logits
            largest, log_sum, row_entropy = softmax_(probabilities)
            filtered[indexes] = unfiltered[indexes] = chosen - largest[rows] - log_sum[rows]
            if distribution.is_filtered:
                filtered[indexes] -= _kept_mass(
                    probabilities, distribution.keep_mask(probabilities), rows, tokens
                ).log()
            entropy[indexes] = row_entropy[rows]
            # Kept for the backward pass, except under a soft cap, whose derivative needs the logits themselves.
            if states.requires_grad and targets.transform.cap is None and len(ctx.probabilities) < SAVED_LOGIT_CHUNKS:
                ctx.probabilities[span.start] = probabilities
        ctx.save_for_backward(states, weight, bias)
        if not targets.entropy_grad:
            ctx.mark_non_differentiable(entropy)
        return filtered, unfiltered, entropy

    @staticmethod
    def backward(ctx: Any, d_filtered: Tensor, d_unfiltered: Tensor, d_entropy: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias = ctx.saved_tensors
        targets: Targets = ctx.targets
        d_states = torch.empty_like(states)
        for span, indexes, rows in ctx.chunks:
            probabilities, cap_slope = ctx.probabilities.pop(span.start, None), None
            if probabilities is None:
                logits = _logits(states[span], weight, bias, targets)
                if targets.transform.cap is not None:
                    cap_slope = 1 - (logits * (targets.distribution.temperature / targets.transform.cap)).square()
                softmax_(probabilities := logits)
            d_outputs = [each[indexes] for each in (d_filtered, d_unfiltered, d_entropy)]
            d_logits = _logit_gradient(probabilities, rows, targets.tokens[indexes], d_outputs, targets)
            if cap_slope is not None:
                d_logits *= cap_slope
            if weight is None:
                d_states[span] = d_logits
                continue
            if ctx.needs_input_grad[2]:
                accumulate_grad(ctx.head[1], d_logits.sum(0))
            trained = ctx.head[0] if ctx.needs_input_grad[1] else None
            d_states[span] = head_backward(d_logits.to(targets.dtype), states[span], weight, trained)
        return d_states, None, None, None


def _logit_gradient(
    probabilities: Tensor, rows: Tensor, tokens: Tensor, d_outputs: list[Tensor], targets: Targets
) -> Tensor:
    """Gradient w.r.t. the logits, `[rows, vocab]`, written over the probabilities.

    The caller applies the soft cap's derivative.
    """
    distribution = targets.distribution
    d_filtered, d_unfiltered, d_entropy = (d * (targets.transform.scale / distribution.temperature) for d in d_outputs)

    def sum_by_row(values: Tensor) -> Tensor:
        return values.new_zeros(len(probabilities)).index_add_(0, rows, values)[:, None]

    from_entropy = None
    if targets.entropy_grad:  # dH/dz = -p log p - p H
        terms = torch.special.entr(probabilities)
        from_entropy = terms.addcmul_(probabilities, terms.sum(-1, keepdim=True), value=-1).mul_(sum_by_row(d_entropy))

    at_token = d_filtered + d_unfiltered
    if distribution.is_filtered:
        kept = distribution.keep_mask(probabilities)
        d_mass = d_filtered / _kept_mass(probabilities, kept, rows, tokens)
        at_token -= d_mass * probabilities[rows, tokens] * ~kept[rows, tokens]
        gradient = probabilities.mul_(-sum_by_row(d_unfiltered) - kept * sum_by_row(d_mass))
    else:
        gradient = probabilities.mul_(-sum_by_row(at_token))
    if from_entropy is not None:
        gradient += from_entropy
    return gradient.index_put_((rows, tokens), at_token, accumulate=True)
