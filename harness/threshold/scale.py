"""The searched range, as evenly spaced positions with a round value at each."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property

STEPS = 500  # positions go from 0, the low end, to this, the high end


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    is_log: bool = False
    is_whole: bool = False

    def exact(self, position: float) -> float:
        share = position / STEPS
        if self.is_log:
            return math.exp((1 - share) * math.log(self.low) + share * math.log(self.high))
        return (1 - share) * self.low + share * self.high

    @cached_property
    def values(self) -> dict[int, float]:
        """Those that may be tried, by position. Whole numbers may leave positions without one."""
        found = {0: self.low}
        for position in range(1, STEPS):
            below, above = self.exact(position - 0.5), self.exact(position + 0.5)
            value = roundest(below, above)
            if below <= value < above and (not self.is_whole or value.is_integer()):
                found[position] = value
        return {**found, STEPS: self.high}

    @cached_property
    def _positions(self) -> list[int]:
        return list(self.values)

    def at_or_below(self, position: float) -> int:
        return self._positions[max(bisect_right(self._positions, position) - 1, 0)]

    def at_or_above(self, position: float) -> int:
        return self._positions[bisect_left(self._positions, min(position, STEPS))]

    def choose(self, target: float, first: float, last: float) -> int:
        """The position with the roundest value from `first` to `last`, or else the nearest.

        Round values read well, and later batches and sweeps are likely to meet them again.
        """
        start, stop = bisect_left(self._positions, first), bisect_right(self._positions, last)
        if within := self._positions[start:stop]:
            return min(within, key=lambda at: (_digits(self.values[at]), abs(at - target)))
        neighbours = self.at_or_below(target), self.at_or_above(target)
        return min(neighbours, key=lambda at: abs(at - target))

    def between(self, position: float) -> float:
        """A value to report for a position that lies between two that may be tried."""
        below, above = (self.values[f(position)] for f in (self.at_or_below, self.at_or_above))
        margin = (above - below) / 4
        return roundest(below + margin, above - margin)

    def typed(self, value: float) -> str:
        """As an override gives it."""
        return str(int(value)) if self.is_whole else repr(float(value))


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits from `low` to `high`."""
    if low <= 0 <= high:
        return 0.0
    middle = low / 2 + high / 2
    rounded = (float(f"{middle:.{digits}e}") for digits in range(17))
    return next(value for value in rounded if low <= value <= high)


def _digits(value: float) -> int:
    return len(f"{abs(value):.14e}".partition("e")[0].replace(".", "").strip("0"))
