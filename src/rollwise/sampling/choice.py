"""Draws one token from each row of logits."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rollwise.errors import RunError
from rollwise.model.distribution import Distribution


def choose(logits: Tensor, distribution: Distribution, draws: Sequence[float]) -> tuple[list[int], list[float]]:
    """The tokens at the given quantiles, and their log-probs under the distribution that they came from."""
    if distribution.temperature == 0:
        largest, tokens = logits.max(-1)
        return _checked(tokens, largest - largest)
    if distribution.temperature != 1:
        logits = logits / distribution.temperature
    probabilities = logits.softmax(-1)
    if distribution.is_cut:
        probabilities *= distribution.kept(probabilities)
    # A running sum and a search: torch.multinomial is slow, and cannot give each row its own stream.
    running = probabilities.cumsum(-1)
    total = running[:, -1:]
    quantiles = torch.tensor(draws, device=logits.device)[:, None].clamp(max=1 - 2**-23)
    tokens = torch.searchsorted(running, quantiles * total, right=True).clamp(max=logits.shape[-1] - 1)
    if logits.is_cuda:  # a parallel sum can step by a rounding error at a token of no probability
        tokens = torch.where(probabilities.gather(-1, tokens) > 0, tokens, probabilities.argmax(-1, keepdim=True))
    return _checked(tokens[:, 0], (probabilities.gather(-1, tokens) / total).log()[:, 0])


def _checked(tokens: Tensor, logprobs: Tensor) -> tuple[list[int], list[float]]:
    values = logprobs.tolist()
    if not math.isfinite(sum(values)):
        raise RunError("The model's logits are not finite: its weights have diverged. Lower optimizer.lr.")
    return tokens.tolist(), values
