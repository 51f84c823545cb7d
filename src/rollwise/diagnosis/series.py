"""Metrics as columns, and the stretches of a run in which one was too high."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rollwise.diagnosis import thresholds
from rollwise.diagnosis.thresholds import Limits
from rollwise.errors import InputError
from rollwise.records.format import Row
from rollwise.records.progress import share_estimate_of, unbiased

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def needed_z(looks: int) -> float:
    """Standard errors that evidence needs. It grows with the looks taken, so that chance wins no more often."""
    return math.sqrt(thresholds.FIRST_LOOK_Z**2 + 2 * math.log(max(looks, 1)))


def trailing_sums(values: Floats, width: int) -> Floats:
    """The sum of each value and the `width - 1` before it, or as many as there are."""
    totals = np.cumsum(values)
    return np.concatenate([totals[:width], totals[width:] - totals[:-width]])


@dataclass(frozen=True)
class Spell:
    """A stretch in which a metric was too high."""

    began: int
    level: float
    ended: int | None  # None while it lasts

    @property
    def until(self) -> str:
        return "" if self.ended is None else f" (until step {self.ended})"


@dataclass(frozen=True)
class Series:
    """A metric at the steps that have it, with the number of groups behind each value."""

    steps: Floats
    values: Floats
    groups: Floats

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, part: slice | Flags) -> "Series":
        return Series(self.steps[part], self.values[part], self.groups[part])

    @property
    def window(self) -> int:
        return min(max(len(self) // thresholds.WINDOWS_PER_RUN, thresholds.MIN_WINDOW), thresholds.MAX_WINDOW)

    @property
    def start(self) -> "Series":
        """The first steps: few, as a run can change quickly, and never most of it."""
        return self[: max(1, min(thresholds.MIN_WINDOW, len(self) // 4))]

    @property
    def end(self) -> "Series":
        return self[-max(1, min(self.window, len(self) // 2)) :]

    @property
    def share(self) -> float:
        """The mean over all the groups. NaN, which passes no threshold, if there are none."""
        return float(self.values @ self.groups / self.groups.sum()) if len(self) else math.nan

    @property
    def median(self) -> float:
        return float(np.median(self.values)) if len(self) else math.nan

    def share_above(self, limits: Limits) -> Spell | None:
        """Where a share passed its limits. Each group counts as one draw, as its answers go together."""
        groups = trailing_sums(self.groups, self.window)
        shares = trailing_sums(self.values * self.groups, self.window) / groups
        noise = np.sqrt(limits.fine * (1 - limits.fine) / groups)
        high = (shares > limits.fault) & (shares > limits.fine + needed_z(len(self)) * noise)
        if not high.any():
            return None
        last = int(np.flatnonzero(high)[-1])
        level = shares[-1] if high[-1] else shares[high].max()
        return self._spell(self.values - (limits.fine + limits.fault) / 2, last, float(level))

    def still_above(self, limits: Limits) -> Spell | None:
        """The same, if it lasts to the latest step."""
        spell = self.share_above(limits)
        return spell if spell and spell.ended is None else None

    def often(self, flags: Flags, *, at_least: int = thresholds.LASTING_STEPS, share: float = 0.5) -> Spell | None:
        """Where more than a share of the steps in a window were flagged."""
        if not flags.any():
            return None
        marks = flags.astype(np.float64)
        counts = trailing_sums(marks, self.window)
        high = (counts >= at_least) & (counts > share * np.minimum(np.arange(1, len(self) + 1), self.window))
        if not high.any():
            return None
        last = int(np.flatnonzero(high)[-1])
        window = slice(max(0, last + 1 - self.window), last + 1)
        return self._spell(marks - share, last, self[window][flags[window]].median)

    def _spell(self, excess: Floats, last: int, level: float) -> Spell:
        # It began where the excess summed up to its end is largest, which a dip on the way does not move.
        first = last - int(np.argmax(np.cumsum(excess[last::-1])))
        return Spell(int(self.steps[first]), level, None if last == len(self) - 1 else int(self.steps[last]))


class History:
    """The rows of a run. A column is made when first asked for, and then only extended."""

    def __init__(self, rows: Iterable[Row]) -> None:
        self._rows = list(rows)
        self._columns: dict[str, Floats] = {}

    def append(self, row: Row) -> None:
        self._rows.append(row)

    def names(self) -> list[str]:
        return sorted({name for row in self._rows for name in row})

    def column(self, name: str) -> Floats:
        """One value for each row, NaN where it has none. Where prompts were skipped, it is the estimate for all."""
        known = self._columns.get(name, np.empty(0))
        if len(known) < len(self._rows):
            try:
                new = np.fromiter((unbiased(row, name) for row in self._rows[len(known) :]), np.float64)
            except (TypeError, ValueError, OverflowError):
                raise InputError(f"metrics.jsonl has a {name} that is not a number. Undo the edit to it.") from None
            known = self._columns[name] = np.concatenate([known, np.where(np.isfinite(new), new, np.nan)])
        return known

    def series(self, values: str | Floats) -> Series:
        """A metric, or a column worked out from several."""
        column = self.column(values) if isinstance(values, str) else values
        steps = self.column("step")
        present = np.isfinite(column + steps)
        return Series(steps[present], column[present], np.fmax(self.column("groups/generated")[present], 1))

    def group_share(self, name: str) -> Floats:
        sampled = self.column(name) / np.maximum(self.column("groups/generated"), 1)
        estimate = self.column(share_estimate_of(name))
        return np.where(np.isnan(self.column("groups/skipped")), sampled, estimate)
