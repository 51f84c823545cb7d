"""Samples one token from each row of logits."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rollwise.errors import RunError
from rollwise.kernels.cpu import logits as c_logits
from rollwise.kernels.cpu.library import has_c_kernels
from rollwise.models.distribution import Distribution


class Logits(NamedTuple):
    values: Tensor  # [rows, vocab]
    rows: Tensor  # [sequences], the row of each. Equal sequences share one


def sample(
    logits: Tensor, distribution: Distribution, uniforms: Sequence[float], rows: Tensor | None = None
) -> tuple[list[int], list[float]]:
    """Returns a token and its log-prob for each of the `uniforms`, which are in [0, 1). Overwrites `logits`.

    `logits` is [rows, vocab]. `rows` says which row each token is drawn from; by default there is one from each.
    """
    rows = torch.arange(len(logits), device=logits.device) if rows is None else rows
    if distribution.temperature == 0:
        largest, tokens = (each[rows] for each in logits.max(-1))
        return _to_lists(tokens, largest - largest)
    if distribution.temperature != 1:
        logits = logits / distribution.temperature
    if has_c_kernels(logits):
        c_logits.softmax_(probabilities := logits)
    else:
        probabilities = logits.softmax(-1)
    if distribution.is_filtered:
        probabilities *= distribution.keep_mask(probabilities)
    tokens, totals = (c_logits.sample_inverse_cdf if has_c_kernels(logits) else _sample_inverse_cdf)(
        probabilities, uniforms, rows
    )
    return _to_lists(tokens[:, 0], (probabilities[rows, tokens[:, 0]] / totals[:, 0]).log())


def _sample_inverse_cdf(weights: Tensor, uniforms: Sequence[float], rows: Tensor) -> tuple[Tensor, Tensor]:
    """From unnormalised `weights` [rows, vocab], a token and the total weight for each of `rows`, each [draws, 1].

    torch.multinomial is slower, and cannot give each row its own random stream.
    """
    weights = weights[rows]
    cumulative = weights.cumsum(-1)
    totals = cumulative[:, -1:]
    quantiles = weights.new_tensor(uniforms)[:, None].clamp(max=1 - 2**-23)
    tokens = torch.searchsorted(cumulative, quantiles * totals, right=True).clamp(max=weights.shape[-1] - 1)
    if weights.is_cuda:  # rounding in a parallel cumsum can select a token of zero probability
        tokens = torch.where(weights.gather(-1, tokens) > 0, tokens, weights.argmax(-1, keepdim=True))
    return tokens, totals


def _to_lists(tokens: Tensor, logprobs: Tensor) -> tuple[list[int], list[float]]:
    values = logprobs.tolist()
    if not math.isfinite(sum(values)):
        raise RunError("The model's logits are not finite: its weights have diverged. Lower optimizer.lr.")
    return tokens.tolist(), values
