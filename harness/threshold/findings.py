"""What a search has found. No number is given that the runs do not bear out."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .posterior import RISING, Count, Posterior, posterior, total
from .response import Response
from .scale import STEPS, roundest

CONFIDENCE = 0.95
RARE = (0.05, 0.1, 0.2)  # the lowest of these rates that the runs can back is the one given
_TAILS = np.array([1 - CONFIDENCE, 1, 1 + CONFIDENCE]) / 2  # and the median between them
_SHARP = STEPS / 100  # the widest interval of an edge that is called so
_FEWEST_FOR_RARE = 4  # runs in a stretch, before the model may call the event rare there
_DRAWS = (np.arange(400) + 0.5) / 400

Shape = Literal["edge", "sharp", "outside", "never", "always", "no_trend", "not_monotone"]


@dataclass(frozen=True)
class Estimate:
    """With its interval. Each is None where it lies beyond what was searched."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Rare:
    """By the model, the chance is under `rate` from the good end of the range to `value`."""

    value: float
    rate: float
    seen: Count  # in the runs that were made there


@dataclass(frozen=True)
class Finding:
    shape: Shape
    response: Response
    direction: int | None = None
    half: Estimate = Estimate()  # where half of the seeds have the event
    rare: Rare | None = None
    parts: tuple["Finding", ...] = ()  # of a response that is not monotone


@dataclass(frozen=True)
class Shift:
    """From one variant's midpoint to another's."""

    direction: int
    is_ratio: bool  # or else a difference, as for a range that reaches 0
    size: Estimate


def finding(response: Response) -> Finding:
    if response.is_uniform:
        return Finding("always" if total(response.counts).events else "never", response)
    if len(response.parts) > 1:
        return Finding("not_monotone", response, parts=tuple(map(finding, response.parts)))
    if response.trend < CONFIDENCE:
        return Finding("no_trend", response)

    scale, fit = response.scale, response.fit
    low, middle, high = fit.midpoint(_TAILS)

    def is_inside(position: float) -> bool:
        return response.first < position < response.last

    half = Estimate(
        scale.between(middle) if is_inside(middle) else None,
        scale.values[scale.at_or_below(low)] if is_inside(low) else None,
        scale.values[scale.at_or_above(high)] if is_inside(high) else None,
    )
    shape: Shape = "edge" if is_inside(middle) else "outside"
    if response.is_settled or (response.gap and shape == "edge" and high - low <= _SHARP):
        shape = "sharp"
    rare = next(filter(None, (_rare(response, rate) for rate in RARE)), None)
    return Finding(shape, response, fit.direction, half, rare)


def shift(first: Finding, second: Finding) -> Shift | None:
    """How far `second`'s midpoint lies from `first`'s, or a bound if one is beyond the range.

    There is none if they go in opposite directions, or if either has no one direction.
    """
    directions = {each.direction for each in (first, second)} - {None}
    is_untold = any(
        each.shape in ("not_monotone", "no_trend") or not each.response.counts
        for each in (first, second)
    )
    if len(directions) != 1 or is_untold:
        return None
    direction, scale = directions.pop() or 0, first.response.scale
    (first_least, first_most), (second_least, second_most) = (
        _draws(each.response, posterior(each.response.counts, direction))
        for each in (first, second)
    )
    is_ratio = scale.low > 0
    least = _quantile(_apart(second_least, first_most, is_ratio), _TAILS[0])
    most = _quantile(_apart(second_most, first_least, is_ratio), _TAILS[2])
    value = None
    if first.half.value is not None and second.half.value is not None:
        value = second.half.value - first.half.value
        value = second.half.value / first.half.value if is_ratio else value
    if is_ratio:
        least, most = (None if end is None else math.exp(end) for end in (least, most))
    size = _rounded(Estimate(value, least, most))
    return Shift(direction, is_ratio, size) if size != Estimate() else None


def _rounded(size: Estimate) -> Estimate:
    """To the digits that its interval bears, and the interval outward."""
    value, low, high = size.value, size.low, size.high
    width = math.inf if low is None or high is None else high - low

    def slack(number: float) -> float:
        return min(abs(number) / 40, width / 10)

    return Estimate(
        None if value is None else roundest(value - slack(value), value + slack(value)),
        None if low is None else roundest(low - slack(low), low),
        None if high is None else roundest(high, high + slack(high)),
    )


def _rare(response: Response, rate: float) -> Rare | None:
    scale, limit = response.scale, response.fit.last_under(rate, CONFIDENCE)
    if response.fit.direction == RISING:
        first, last = response.first, scale.at_or_below(min(limit, response.last))
        is_found, position = limit >= first, last
    else:
        first, last = scale.at_or_above(max(limit, response.first)), response.last
        is_found, position = limit <= last, first
    seen = total({at: count for at, count in response.counts.items() if first <= at <= last})
    return (
        Rare(scale.values[position], rate, seen)
        if is_found and seen.runs >= _FEWEST_FOR_RARE
        else None
    )


def _draws(response: Response, fit: Posterior) -> tuple[np.ndarray, np.ndarray]:
    """The least and most that evenly drawn midpoints may be. Beyond the range, nothing is known."""
    scale = response.scale
    positions = fit.midpoint(_DRAWS)
    least = [scale.values[scale.at_or_below(min(at, response.last))] for at in positions]
    most = [scale.values[scale.at_or_above(max(at, response.first))] for at in positions]
    return (
        np.where(positions < response.first, -np.inf, least),
        np.where(positions > response.last, np.inf, most),
    )


def _apart(ours: np.ndarray, theirs: np.ndarray, as_logs: bool) -> np.ndarray:
    """Every difference of one of ours and one of theirs."""
    if as_logs:
        ours, theirs = (np.log(x, where=np.isfinite(x), out=x.copy()) for x in (ours, theirs))
    return np.subtract.outer(ours, theirs)


def _quantile(values: np.ndarray, share: float) -> float | None:
    found = float(np.quantile(values, share, method="nearest"))
    return found if math.isfinite(found) else None
