"""What a step would have measured had no prompt been skipped.

A turn counts as its prompt's last flat group. If it was sampled, the difference from that group is added, divided by
the chance of being sampled. That is right on average however the model has changed, and exact where it has not.
"""

from collections.abc import Sequence
from statistics import fmean

from rollwise.algorithm.revisiting import Streak
from rollwise.diagnosis.statistics import mean_interval
from rollwise.loop.turns import Turn
from rollwise.records.format import Row

_SHARES = ("truncated", "empty", "flat", "cut_off", "failed", "right", "wrong")


def over_all_prompts(sampled: Sequence[tuple[Turn, Row]], skipped: Sequence[Turn], by_source: bool) -> Row:
    """Each sampled turn comes with its group's figures. Estimates are kept within the range of what was seen."""
    turns = [(turn, _corrected(turn, seen)) for turn, seen in sampled]
    turns += [(turn, _expected(turn.streak)) for turn in skipped]

    def values(name: str, source: str | None = None) -> list[float]:
        return [figures[name] for turn, figures in turns if name in figures and source in (None, turn.source)]

    row = {name: _within(fmean(values(name)), [0, 1]) for name in _SHARES}
    remembered = [turn.streak.score for turn, _ in turns if turn.streak]
    scores = [seen["score"] for _, seen in sampled if "score" in seen] + remembered
    means = {"score": values("score")}
    if by_source:
        means |= {f"source/{name}/score": values("score", name) for name in sorted({turn.source for turn, _ in turns})}
    row |= {name: _within(fmean(each), scores) for name, each in means.items() if each}
    if (finished := sum(values("finished_share"))) > 0:
        seen_finished = [
            seen["finished_score"] / seen["finished_share"] for _, seen in sampled if seen["finished_share"]
        ]
        row["finished"] = _within(sum(values("finished_score")) / finished, seen_finished + remembered)
    if len(means["score"]) > 1:
        row["stderr"] = mean_interval(means["score"]).stderr
    return {f"all_prompts/{name}": value for name, value in row.items()}


def _within(value: float, seen: Sequence[float]) -> float:
    return min(max(value, min(seen)), max(seen))


def _corrected(turn: Turn, seen: Row) -> Row:
    expected = _expected(turn.streak)
    return seen | {name: usual + (seen[name] - usual) / turn.chance for name, usual in expected.items() if name in seen}


def _expected(streak: Streak | None) -> Row:
    if streak is None:
        return {}
    kind = {"flat": 1, "right": streak.right is True, "wrong": streak.right is False}
    return (
        dict.fromkeys(_SHARES, 0.0)
        | kind
        | {"score": streak.score, "finished_score": streak.score, "finished_share": 1}
    )
