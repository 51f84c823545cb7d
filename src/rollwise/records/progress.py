"""Reads a metric so that it can be compared between steps, whichever prompts `batch.revisit_flat` skipped."""

import math
from collections.abc import Iterable

from rollwise.records.format import Row

_ESTIMATES = {
    "score/generated": "all_prompts/score",
    "score/stderr": "all_prompts/stderr",
    "score/finished": "all_prompts/finished",
    "truncated/share": "all_prompts/truncated",
    "empty/share": "all_prompts/empty",
}


def estimate_of(name: str) -> str:
    """The metric that stands for this one where prompts are skipped."""
    return _ESTIMATES.get(name) or (f"all_prompts/{name}" if name.startswith("source/") else name)


def share_estimate_of(count: str) -> str:
    """The same for a count of groups, as a share of them."""
    return count.replace("groups/", "all_prompts/")


def unbiased(row: Row, name: str) -> float:
    """NaN if the row has no value."""
    return row.get(estimate_of(name) if "groups/skipped" in row else name, math.nan)


def progress_curve(rows: Iterable[Row]) -> list[float]:
    return [score for row in rows if not math.isnan(score := unbiased(row, "score/generated"))]
