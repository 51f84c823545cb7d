"""Finds TRL's fastest settings on whole steps, changing one setting at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from benchmarks.peer.settings import PRECISIONS, Peer

CLEARLY_SLOWER = 1.1


@dataclass(frozen=True)
class Timing:
    """Of a step, or the limits for one."""

    seconds: float = math.inf
    sample: float = math.inf
    stopped: str = ""  # why the step did not end


@dataclass(frozen=True)
class Choices:
    """The search starts from the first of each, and from `micro_batch`."""

    versions: Sequence[str]
    precisions: Sequence[str]
    modes: Sequence[str]
    micro_batches: Sequence[int]  # in rising order
    micro_batch: int
    float32_weights: bool = False  # rules out settings that round the trained weights


def fastest(choices: Choices, trial: Callable[[Peer, Timing], Timing]) -> Peer:
    """`trial` times a step, and abandons it at the limits that it is given."""
    timings: dict[Peer, Timing] = {}

    def seconds(peer: Peer) -> float:
        if choices.float32_weights and peer.weights != "float32":
            return math.inf
        if peer not in timings:
            timings[peer] = trial(peer, _limits(peer, timings))
        return timings[peer].seconds

    def with_precision(peer: Peer, name: str) -> Peer:
        return replace(peer, bf16=PRECISIONS[name][0], weights=PRECISIONS[name][1])

    best = Peer(choices.versions[0], choices.modes[0], *PRECISIONS[choices.precisions[0]], choices.micro_batch)
    for version in choices.versions:
        own = replace(best, version=version)
        own = min([own, *(with_precision(own, name) for name in choices.precisions)], key=seconds)
        own = min([own, *(replace(own, mode=mode) for mode in choices.modes)], key=seconds)
        at = choices.micro_batches.index(own.micro_batch)
        for sizes in (choices.micro_batches[at + 1 :], reversed(choices.micro_batches[:at])):
            for size in sizes:
                taken = seconds(other := replace(own, micro_batch=size))
                if taken == math.inf or taken > CLEARLY_SLOWER * seconds(own):
                    break
                own = min(own, other, key=seconds)
        best = min(best, own, key=seconds)

    if seconds(best) == math.inf:
        raise SystemExit("TRL finished no step:\n" + "\n".join(f"{p}: {t.stopped}" for p, t in timings.items()))
    # A machine's speed drifts during a search, so a close result is settled by two steps next to each other.
    close = [peer for peer in sorted(timings, key=seconds)[:2] if seconds(peer) <= CLEARLY_SLOWER * seconds(best)]
    return min(close, key=lambda peer: trial(peer, Timing()).seconds) if len(close) > 1 else best


def _limits(peer: Peer, timings: dict[Peer, Timing]) -> Timing:
    if not timings:
        return Timing()
    best, timing = min(timings.items(), key=lambda item: item[1].seconds)
    # A mode changes only the sampling, so one that samples more slowly has lost before it learns.
    other_mode = peer.mode != best.mode and peer.precision == best.precision
    return Timing(CLEARLY_SLOWER * timing.seconds, CLEARLY_SLOWER * timing.sample if other_mode else math.inf)
