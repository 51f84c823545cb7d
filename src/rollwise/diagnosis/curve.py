"""A score over the steps, with its noise: whether it rose, and whether it has fallen from its best."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rollwise.diagnosis import thresholds
from rollwise.diagnosis.series import Floats, History, Series, needed_z, trailing_sums
from rollwise.diagnosis.statistics import Z_95, t_tail

_MAX_POINTS = 240  # the trend test sees only slow waves, so a longer run loses nothing by being averaged down
_MEDIAN_SQUARED_NORMAL = 0.455
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Level:
    mean: float
    stderr: float

    def __sub__(self, other: "Level") -> "Level":
        return Level(self.mean - other.mean, math.hypot(self.stderr, other.stderr))

    @property
    def z(self) -> float:
        return self.mean / max(self.stderr, _ROUNDING)


@dataclass(frozen=True)
class Fall:
    began: int
    best: float
    now: float
    collapse: bool


class Curve:
    """It holds at least one point."""

    def __init__(self, series: Series, variances: Floats) -> None:
        self.series, self.variances = series, variances
        self.steps, self.values = series.steps, series.values
        self.within_unit = bool(self.values.min() >= 0 and self.values.max() <= 1)

    def __len__(self) -> int:
        return len(self.values)

    def level(self, part: slice) -> Level:
        values = self.values[part]
        return Level(float(values.mean()), math.sqrt(self.variances[part].sum()) / len(values))

    @cached_property
    def start(self) -> Level:
        """Over as many steps as the end, unless the very first ones were clearly different."""
        first, wide = self.level(slice(len(self.series.start))), self.level(slice(len(self.series.end)))
        steady = len(self.series.end) > thresholds.MIN_WINDOW and abs((wide - first).z) < Z_95
        return wide if steady else first

    @cached_property
    def end(self) -> Level:
        return self.level(slice(-len(self.series.end), None))

    def scale(self, best: float) -> float:
        """What a change is measured against. Scores outside [0, 1] have no natural zero."""
        if self.within_unit:
            return best
        return max(best - self.start.mean, 2 * math.sqrt(np.mean(self.variances * self.series.groups)))

    @cached_property
    def direction(self) -> int:
        """1 if it has risen beyond its noise, -1 if it has sunk, else 0."""
        gain = self.end - self.start
        noise = needed_z(len(self)) * (self.start.stderr + self.end.stderr)
        if gain.mean > max(noise, thresholds.CLEAR_RISE * self.scale(self.end.mean), _ROUNDING):
            return 1
        if len(self) < thresholds.MIN_TREND_STEPS:
            return 0
        t, freedom = _trend(self.values, self.variances)
        return int(np.sign(t)) if t_tail(abs(t), freedom) < thresholds.TREND_P and t * gain.mean > 0 else 0

    @cached_property
    def fall(self) -> Fall | None:
        """Set while the score is clearly under its best, however often that is asked."""
        best, floor, _ = self._best
        z, scale, below = needed_z(len(self)), self.scale(best), len(self) - 1 - self._last_good
        widths = [width for width in thresholds.LEVEL_WINDOWS if width <= below]
        levels = ((self.level(slice(-width, None)), self._wander[width]) for width in widths)
        now = next((at for at, wander in levels if at.mean + z * max(at.stderr, wander) < floor - _ROUNDING), None)
        if not now or best - self.level(slice(-widths[0], None)).mean < thresholds.DEGRADING_FALL * scale:
            return None
        # A collapse stops the run, so it is measured from the least that the best may have been.
        large = floor - now.mean >= thresholds.COLLAPSE_FALL * self.scale(floor)
        large = large and best - now.mean >= thresholds.MIN_COLLAPSE * self.within_unit
        return Fall(int(self.steps[self._last_good + 1]), best, now.mean, large)

    @property
    def last_good_step(self) -> int:
        """The last step before the score went under its best level and stayed there."""
        return int(self.steps[self._last_good])

    @cached_property
    def _wander(self) -> dict[int, float]:
        """By width, how far this run's window means stray as a matter of course, noise that lasts included."""
        wander, wider = {}, 0.0
        for width in sorted(thresholds.LEVEL_WINDOWS, reverse=True):
            if len(self) >= thresholds.WINDOWS_TO_MEASURE_DRIFT * width:
                means = trailing_sums(self.values, width)[width - 1 :] / width
                # Second differences ignore a steady trend, and their median ignores a single crash.
                bends = means[2 * width :] - 2 * means[width:-width] + means[: -2 * width]
                wider = max(wider, math.sqrt(np.median(bends**2) / 6 / _MEDIAN_SQUARED_NORMAL))
            wander[width] = wider
        return wander

    @cached_property
    def _best(self) -> tuple[float, float, int]:
        """Of the window whose mean is surest to be high: that mean, the least it may truly be, and its first index."""
        candidates = []
        for width in thresholds.LEVEL_WINDOWS:
            counts = np.minimum(np.arange(1, len(self) + 1), width)
            means = trailing_sums(self.values, width) / counts
            stderrs = np.maximum(np.sqrt(trailing_sums(self.variances, width)) / counts, self._wander[width])
            floors = means - needed_z(len(self)) * stderrs
            at = int(np.argmax(floors))
            candidates.append((float(means[at]), float(floors[at]), max(0, at + 1 - width)))
        return max(candidates, key=lambda candidate: candidate[1])

    @cached_property
    def _last_good(self) -> int:
        best, floor, first = self._best
        bar = min(floor, best - thresholds.HEALTHY_FALL * self.scale(best)) - _ROUNDING
        # A dip from which the score has recovered is forgotten.
        good = np.flatnonzero(trailing_sums(self.values[first:] - bar, thresholds.RECOVERY_STEPS) >= 0)
        first += max(0, int(good[-1]) + 1 - thresholds.RECOVERY_STEPS) if len(good) else 0
        return first + int(np.argmax(np.cumsum(self.values[first:] - bar)))


def curve_of(history: History, values: str | Floats, stderr: str | None = None) -> Curve | None:
    """A training curve. Its noise is the largest of three estimates, as each can be too small by chance."""
    column = history.column(values) if isinstance(values, str) else values
    series = history.series(column)
    if not len(series):
        return None
    stated = np.nan_to_num(history.column(stderr)) ** 2 if stderr else np.zeros(len(column))
    own = history.series(np.where(np.isfinite(column), stated, np.nan)).values
    variances = np.maximum(own, np.mean(own * series.groups) / series.groups)
    if len(series) >= thresholds.MIN_TREND_STEPS or (len(series) > 1 and not own.any()):
        jitter = np.median(np.diff(series.values) ** 2) / 2 / _MEDIAN_SQUARED_NORMAL
        variances = np.maximum(variances, jitter)
    return Curve(series, variances)


def held_out_curve(history: History) -> Curve | None:
    scores = history.column("eval/score")
    # The interval knows that a score of 0 or 1 is still uncertain, where the standard error says 0.
    widths = (history.column("eval/high") - history.column("eval/low")) / (2 * Z_95)
    stderr = np.fmax(history.column("eval/stderr"), widths)
    series = history.series(np.where(np.isfinite(stderr), scores, np.nan))
    if not len(series):
        return None
    return Curve(series, history.series(np.where(np.isfinite(scores), stderr, np.nan)).values ** 2)


def _trend(values: Floats, variances: Floats) -> tuple[float, int]:
    """Student's t for the best-fitting shape of rise, and its degrees of freedom.

    The fit is made on the curve's slowest cosine components alone. Their noise is nearly independent and equal even
    when neighbouring steps' is not, and what the shape leaves of them measures it, slow drift included.
    """
    count = len(values)
    waves = min(max(count // thresholds.STEPS_PER_WAVE, thresholds.MIN_WAVES), thresholds.MAX_WAVES)
    edges = np.linspace(0, count, min(count, _MAX_POINTS) + 1).astype(int)
    time = (edges[:-1] + edges[1:]) / (2 * count)
    basis = math.sqrt(2 / count) * np.cos(np.pi * np.outer(np.arange(1, waves + 1), time))
    observed = basis @ np.add.reduceat(values - values.mean(), edges[:-1])
    shapes = np.array([time, time**4, -np.exp(-4 * time), -np.exp(-16 * time), -np.exp(-64 * time)])
    shapes = (shapes - shapes.mean(axis=1, keepdims=True)) @ basis.T
    fits = shapes @ observed / np.linalg.norm(shapes, axis=1)
    fit = float(fits[np.argmax(np.abs(fits))])
    noise = max((float(observed @ observed) - fit**2) / (waves - 1), float(variances.mean()), _ROUNDING**2)
    return fit / math.sqrt(noise), waves - 1
