"""Intervals and tests. The prompt is the unit, as the answers to one prompt are not independent."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Interval:
    """A mean, its standard error and its 95% interval."""

    mean: float
    stderr: float
    low: float
    high: float


def mean_interval(per_prompt_means: Sequence[float]) -> Interval:
    """Wilson's interval for scores within [0, 1], and Student's for others. One prompt has a standard error of 0."""
    count = len(per_prompt_means)
    if not count:
        raise ValueError("a mean needs at least one prompt")
    mean = math.fsum(per_prompt_means) / count
    squares = math.fsum((value - mean) ** 2 for value in per_prompt_means)
    stderr = math.sqrt(squares / (count - 1) / count) if count > 1 else 0.0
    if all(0 <= value <= 1 for value in per_prompt_means):
        # Means of several answers spread less than scores of 0 and 1 do, for which the two pulls give one interval.
        # The full pull allows for prompts unlike any seen; the lesser keeps the other end from closing in on the mean.
        dispersion = squares / (count * mean * (1 - mean)) if 0 < mean < 1 else 1.0
        ends = [end for pull in (1.0, dispersion) for end in _wilson(count, mean, squares, pull)]
        return Interval(mean, stderr, max(0.0, min(mean, *ends)), min(1.0, max(mean, *ends)))
    half = _t_quantile(0.025, count - 1) * stderr if count > 1 else 0.0
    return Interval(mean, stderr, mean - half, mean + half)


def pass_at_k(right: int, samples: int, k: int) -> float:
    """The chance that k answers, drawn from a prompt's samples without replacement, hold a right one."""
    if not (1 <= k <= samples and 0 <= right <= samples):
        raise ValueError(f"pass@{k} is not defined for {right} right answers among {samples}")
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def reported_ks(samples: int) -> list[int]:
    """The k for which pass@k is given: powers of two, and all the samples."""
    return sorted({2**power for power in range(samples.bit_length())} | {samples} - {0})


def t_tail(t: float, freedom: int) -> float:
    """The chance that Student's t exceeds `t`, by the finite series that whole degrees of freedom have."""
    angle = math.atan(t / math.sqrt(freedom))
    odd = freedom % 2
    term, series = math.cos(angle) if odd else 1.0, 0.0
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    inside = (angle + math.sin(angle) * series) * 2 / math.pi if odd else math.sin(angle) * series
    return (1 - inside) / 2


def _wilson(count: int, mean: float, squares: float, pull: float) -> tuple[float, float]:
    imagined = pull * Z_95**2  # prompts, half of them right
    centre = (count * mean + imagined / 2) / (count + imagined)
    half = Z_95 * math.sqrt(squares + pull * imagined / 4) / (count + imagined)
    return centre - half, centre + half


def _t_quantile(tail: float, freedom: int) -> float:
    low, high = 0.0, 100.0
    while high - low > 1e-9:
        middle = (low + high) / 2
        low, high = (middle, high) if t_tail(middle, freedom) > tail else (low, middle)
    return high
