"""Log-probs, entropy and their gradient, each in one pass over the head's output [rows, VOCAB], in its own dtype.

A row predicts the targets `order[starts[row] : starts[row + 1]]`. `stats` is [rows, 3]: the largest logit,
logsumexp(logits - largest), and the entropy.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)  # stands for -inf, which would give NaN when multiplied by its probability of 0


@triton.jit
def _transformed(raw: tl.tensor, inner: tl.tensor, outer: tl.tensor, CAPPED: tl.constexpr) -> tl.tensor:
    """`outer * tanh(inner * raw)` under a soft cap, and otherwise `outer * raw`."""
    values = raw.to(tl.float32)
    if CAPPED:
        values = 2 * tl.sigmoid(2 * inner * values) - 1
    return values * outer


@triton.jit(do_not_specialize_on_alignment=["starts", "order", "tokens", "stats"])
def forward(
    raw: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    tokens: tl.tensor,
    stats: tl.tensor,
    logprobs: tl.tensor,
    entropies: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    # Running sums of exp(shifted) and of exp(shifted) * shifted, where shifted = logit - largest.
    largest, total, moment = tl.full((), LOWEST, tl.float32), tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        column = first + tl.arange(0, BLOCK)
        logits = _transformed(tl.load(raw + row * VOCAB + column, column < VOCAB, other=0.0), inner, outer, CAPPED)
        logits = tl.where((column >= VOCAB) | (logits < LOWEST), LOWEST, logits)
        new_largest = tl.maximum(largest, tl.max(logits, 0))
        shift, shifted = largest - new_largest, logits - new_largest
        decay, weights = tl.exp(shift), tl.exp(shifted)
        moment = decay * (moment + shift * total) + tl.sum(weights * shifted, 0)
        total = decay * total + tl.sum(weights, 0)
        largest = new_largest
    log_sum = tl.log(total)
    entropy = log_sum - moment / total
    tl.store(stats + 3 * row, largest)
    tl.store(stats + 3 * row + 1, log_sum)
    tl.store(stats + 3 * row + 2, entropy)

    index, end = tl.load(starts + row), tl.load(starts + row + 1)
    while index < end:
        target = tl.load(order + index)
        chosen = _transformed(tl.load(raw + row * VOCAB + tl.load(tokens + target)), inner, outer, CAPPED)
        tl.store(logprobs + target, chosen - largest - log_sum)
        tl.store(entropies + target, entropy)
        index += 1


@triton.jit(do_not_specialize_on_alignment=["starts", "order", "tokens", "stats", "d_logprobs", "d_entropies"])
def backward(
    raw: tl.tensor,
    starts: tl.tensor,
    order: tl.tensor,
    tokens: tl.tensor,
    stats: tl.tensor,
    d_logprobs: tl.tensor,
    d_entropies: tl.tensor,
    d_raw: tl.tensor,
    inner: tl.tensor,
    outer: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
    CAPPED: tl.constexpr,
) -> None:
    """`d_raw` may be `raw`. A target's own term is added before rounding, since near p = 1 it cancels the rest."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    logits = _transformed(tl.load(raw + row * VOCAB + column, column < VOCAB, other=0.0), inner, outer, CAPPED)

    at_tokens = tl.zeros((BLOCK,), tl.float32)
    d_row, d_entropy = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    index, end = tl.load(starts + row), tl.load(starts + row + 1)
    while index < end:
        target = tl.load(order + index)
        d_logprob = tl.load(d_logprobs + target)
        at_tokens += tl.where(column == tl.load(tokens + target).to(tl.int32), d_logprob, 0.0)
        d_row += d_logprob
        d_entropy += tl.load(d_entropies + target)
        index += 1

    logprobs = tl.where(logits < LOWEST, LOWEST, logits) - tl.load(stats + 3 * row) - tl.load(stats + 3 * row + 1)
    probabilities = tl.exp(logprobs)
    from_entropy = probabilities * (logprobs + tl.load(stats + 3 * row + 2))  # -dH/dz = p log p + p H
    gradient = (at_tokens - probabilities * d_row - from_entropy * d_entropy) * outer
    if CAPPED:
        tanh = logits / outer
        gradient *= inner * (1 - tanh * tanh)
    tl.store(d_raw + row * VOCAB + column, gradient, column < VOCAB)
