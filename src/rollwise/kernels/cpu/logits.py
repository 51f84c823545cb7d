"""Wraps logits.c. Inputs are [rows, vocab]."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollwise.kernels.cpu.library import call, empty_float32


def softmax_(logits: Tensor) -> tuple[Tensor, ...]:
    """In-place softmax. Returns the maximum logit, logsumexp(logits - maximum) and the entropy, each [rows]."""
    assert logits.dtype == torch.float32 and logits.is_contiguous()
    stats = empty_float32(3, len(logits))
    call("softmax", logits, stats, *logits.shape)
    return stats.unbind()


def sample_inverse_cdf(weights: Tensor, quantiles: Sequence[float], rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the token at each quantile, in the row that `rows` gives it, and that row's total weight: [draws, 1]."""
    draws = len(quantiles)
    assert rows.shape == (draws,) and rows.dtype == torch.int64
    tokens, totals = weights.new_empty(draws, 1, dtype=torch.int64), empty_float32(draws, 1)
    wanted, weights = weights.new_tensor(quantiles, dtype=torch.float64), weights.float().contiguous()
    call("sample_inverse_cdf", weights, rows.contiguous(), wanted, tokens, totals, draws, weights.shape[1])
    return tokens, totals
