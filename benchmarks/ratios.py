"""Ratios over pairs of steps that took turns. A machine's drift mostly cancels within a pair."""

from collections.abc import Sequence
from statistics import median


def tokens_per_second(step: dict, part: str = "seconds") -> float:
    return sum(sum(group["lengths"]) for group in step["groups"]) / step[part]


def speedups(ours: Sequence[dict], theirs: Sequence[dict], part: str = "seconds") -> list[float]:
    return [tokens_per_second(a, part) / tokens_per_second(b, part) for a, b in zip(ours, theirs, strict=True)]


def with_range(name: str, ratios: Sequence[float]) -> dict:
    return {name: median(ratios), f"{name}_range": [min(ratios), max(ratios)]}


def ratio_text(figures: dict, name: str) -> str:
    lowest, highest = figures[f"{name}_range"]
    return f"{figures[name]:.2f} ({lowest:.2f} to {highest:.2f})"
