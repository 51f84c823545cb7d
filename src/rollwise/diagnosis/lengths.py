"""How long answers are, and the limit that would let them finish."""

import math
from dataclasses import dataclass

from rollwise.config.schema import Config
from rollwise.diagnosis import thresholds
from rollwise.episodes import Stop
from rollwise.records.format import EpisodeRecord

_ROUND_TO = 16


@dataclass(frozen=True)
class Lengths:
    """In sampled tokens."""

    mean: float
    median: int
    p90: int
    max: int
    limit: int


def is_cut_off(episode: EpisodeRecord) -> bool:
    return Stop(episode["stop"]).cut_off


def lengths_of(config: Config, episodes: list[EpisodeRecord]) -> Lengths:
    lengths = [episode["length"] for episode in episodes]
    mean = sum(lengths) / len(lengths)
    return Lengths(mean, _quantile(lengths, 0.5), _quantile(lengths, 0.9), max(lengths), config.sampling.max_new_tokens)


def longer_limit(config: Config) -> int:
    """The limit at which to sample again, to see how long answers would be."""
    return max(thresholds.LONGER_LIMIT_FACTOR * config.sampling.max_new_tokens, thresholds.MIN_LONGER_LIMIT)


def advised_limit(config: Config, cut_off: float, longer_lengths: list[int] | None) -> tuple[int | None, str]:
    """A limit that would cut off under 5% of answers, and a sentence on how it was found."""
    if cut_off <= thresholds.CUT_OFF.fine or not longer_lengths:
        return None, ""
    tried = longer_limit(config)
    unfinished = sum(length >= tried for length in longer_lengths) / len(longer_lengths)
    if unfinished >= thresholds.CUT_OFF.fine:
        return 2 * tried, (
            f"With {tried} tokens {unfinished:.0%} still were, so {2 * tried} is a guess: probe again with it, and "
            "check that the model ends its answers at all."
        )
    needed = max(_quantile(longer_lengths, 1 - thresholds.ADVISED_CUT_OFF), config.sampling.max_new_tokens)
    limit = min((needed // _ROUND_TO + 1) * _ROUND_TO, tried)
    over = sum(length >= limit for length in longer_lengths)
    return limit, f"Of {len(longer_lengths)} answers given more room, {over} reached {limit} tokens."


def _quantile(values: list[int], share: float) -> int:
    return sorted(values)[math.ceil(share * len(values)) - 1]
