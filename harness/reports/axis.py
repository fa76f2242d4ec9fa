"""Putting values of any kind on one log axis, and thinning long curves."""

import math
from dataclasses import dataclass

import numpy as np

_MOST_DECADES_ABOVE, _MOST_DECADES_BELOW = 6, 3  # beyond the bulk of the values
_ABSURD = 1e300
_MOST_TICKS = 7


@dataclass(frozen=True)
class LogAxis:
    """A log scale from 10**low to 10**high, with a lane each for what such a scale cannot show.

    0 lies at position 0, and negative values mirror the positive ones. Above the scale come the
    outliers, then infinity, then NaN.
    """

    low: int
    high: int

    @staticmethod
    def fitting(values: np.ndarray) -> "LogAxis":
        sizes = np.abs(values[np.isfinite(values)])
        decades = np.log10(sizes[(sizes > 0) & (sizes < _ABSURD)])
        if not len(decades):
            return LogAxis(-1, 1)
        bottom, top = np.quantile(decades, [0.02, 0.98], method="nearest")
        low = math.floor(max(decades.min(), bottom - _MOST_DECADES_BELOW))
        high = math.ceil(min(decades.max(), top + _MOST_DECADES_ABOVE))
        return LogAxis(low, max(high, low + 1))

    @property
    def lane(self) -> float:
        return (self.high - self.low) / 10

    def position(self, values: np.ndarray) -> np.ndarray:
        sizes, top = np.abs(values), self.high - self.low + self.lane
        with np.errstate(divide="ignore", invalid="ignore"):
            height = np.clip(np.log10(sizes), self.low, self.high) - self.low + self.lane
            height = np.where(sizes > 10.0**self.high, top + self.lane, height)
            height = np.where(np.isinf(sizes), top + 2 * self.lane, height)
            return np.where(np.isnan(values), top + 3 * self.lane, np.sign(values) * height)

    def is_on_scale(self, values: np.ndarray) -> np.ndarray:
        return (np.abs(values) > 0) & (np.abs(values) <= 10.0**self.high)

    def ticks(self, values: np.ndarray) -> dict[float, str]:
        """Labels by position: the decades, and the lanes that `values` use."""
        signs = [sign for sign in (1, -1) if (sign * values > 0).any()] or [1]
        stride = math.ceil((self.high - self.low) * len(signs) / _MOST_TICKS)
        below = self.low - 1 if len(signs) == 1 else self.low + stride // 2  # leave room for the 0
        labels: dict[float, str] = {}
        for sign in signs:
            decades = range(self.high, below, -stride)
            labels |= {sign * 10.0**d: f"{sign * 10.0**d:g}" for d in decades}
            if (np.isfinite(values) & (sign * values > 10.0**self.high)).any():
                labels[sign * 10.0 ** (self.high + 1)] = "higher" if sign > 0 else "lower"
        for special, label in [(0.0, "0"), (math.inf, "inf"), (-math.inf, "-inf")]:
            if (values == special).any() or (special == 0 and len(signs) == 2):
                labels[special] = label
        if np.isnan(values).any():
            labels[math.nan] = "NaN"
        return dict(zip(self.position(np.array([*labels])).tolist(), labels.values(), strict=True))


def thinned(values: np.ndarray, most: int) -> np.ndarray:
    """The steps worth drawing: both ends, and each stretch's extremes and first bad value."""
    if len(values) <= most:
        return np.arange(len(values))
    size = math.ceil(len(values) / max(most // 2 - 1, 1))
    stretches = np.pad(values, (0, -len(values) % size), mode="edge").reshape(-1, size)
    starts = np.arange(len(stretches)) * size
    finite = np.isfinite(stretches)
    lowest = starts + np.where(finite, stretches, np.inf).argmin(1)
    highest = starts + np.where(finite, stretches, -np.inf).argmax(1)
    first_bad = (starts + finite.argmin(1))[~finite.all(1)]
    picked = np.r_[0, lowest, highest, first_bad, len(values) - 1]
    return np.unique(np.minimum(picked, len(values) - 1))
