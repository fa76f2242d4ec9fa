"""Putting values of any kind on one axis, and thinning long curves."""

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


@dataclass(frozen=True)
class SymlogAxis:
    """Linear up to about `unit` either side of 0 and logarithmic beyond, with the same lanes.

    On a log axis, a curve that crosses 0 would swing through every decade at each crossing.
    """

    unit: float
    low: float
    high: float

    @staticmethod
    def fitting(values: np.ndarray) -> "SymlogAxis":
        most = 10.0 ** LogAxis.fitting(values).high
        usual = values[np.abs(values) <= most]
        sizes = np.abs(usual[usual != 0])
        if not len(sizes):
            return SymlogAxis(1, -1, 1)
        # No less than the range can be divided by.
        unit = max(float(np.quantile(sizes, 0.2, method="nearest")), most / _ABSURD)
        low, high = float(usual.min()), float(usual.max())
        return SymlogAxis(unit, low, high if high > low else low + unit)

    @property
    def lane(self) -> float:
        return 1.0  # and the scale is ten high

    def position(self, values: np.ndarray) -> np.ndarray:
        lanes = (values > self.high) * 1 - (values < self.low) + np.isposinf(values)
        lanes = np.where(np.isnan(values), 3, lanes - np.isneginf(values))
        height = self._height(np.clip(np.nan_to_num(values, nan=self.high), self.low, self.high))
        bottom, top = self._height(self.low), self._height(self.high)
        return np.asarray(10 * (height - bottom) / (top - bottom or 1) + lanes)

    def is_on_scale(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.low) & (values <= self.high)

    def ticks(self, values: np.ndarray) -> dict[float, str]:
        """Round numbers at roughly even heights, and the lanes that `values` use."""
        heights = np.linspace(self._height(self.low), self._height(self.high), _MOST_TICKS + 1)
        edges = np.clip(np.sinh(heights) * self.unit, self.low, self.high)
        labels = {tick: f"{tick:.10g}" for tick in map(_roundest, edges[:-1], edges[1:])}
        is_finite = np.isfinite(values)
        for label, found in [
            ("higher", is_finite & (values > self.high)),
            ("lower", is_finite & (values < self.low)),
            ("inf", np.isposinf(values)),
            ("-inf", np.isneginf(values)),
            ("NaN", np.isnan(values)),
        ]:
            labels |= dict.fromkeys(values[found][:1].tolist(), label)
        return dict(zip(self.position(np.array([*labels])).tolist(), labels.values(), strict=True))

    def _height(self, values: np.ndarray | float) -> np.ndarray:
        return np.asarray(np.arcsinh(np.divide(values, self.unit)))


Axis = LogAxis | SymlogAxis


def _roundest(low: float, high: float) -> float:
    """0 if it lies between them, and else a number with few digits near their middle."""
    if low <= 0 <= high:
        return 0.0
    middle, margin = low / 2 + high / 2, (high - low) / 6
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next((each for each in rounded if low + margin <= each <= high - margin), middle)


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
