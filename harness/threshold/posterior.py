"""The model of a monotone response, and its posterior.

The chance of the event is a logistic curve, which may rise or fall, and may level off short of
0 or 1. The posterior is summed over a grid of such curves. A maximum-likelihood fit would not do:
it does not exist once one value separates the outcomes, as it does at every sharp edge.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from scipy import signal, special

from .scale import STEPS

RISING, FALLING = 1, -1

_MARGIN = STEPS // 4  # how far beyond the range the midpoint may lie
# The midpoint is where the chance is a half. It lies between two positions.
MIDPOINTS = np.arange(-_MARGIN, STEPS + _MARGIN) + 0.5
_OFFSETS = np.arange(-_MARGIN - STEPS, STEPS + _MARGIN) + 0.5  # of a position from a midpoint
_WIDTHS = np.geomspace(0.1, STEPS / 2, 12)  # from a step, to a curve that is nearly flat
# The lowest and highest chance, with their prior. Some seeds may fail, or last, at any value.
_PLATEAUS = {(0, 1): 0.86, (0.1, 1): 0.03, (0.3, 1): 0.02, (0, 0.9): 0.05, (0, 0.7): 0.04}


class Count(NamedTuple):
    events: int
    runs: int


Counts = Mapping[int, Count]  # by position


@dataclass(frozen=True)
class Posterior:
    """Given that the response goes in `direction`."""

    direction: int
    weights: np.ndarray  # by curve and midpoint, on an axis that is mirrored if it falls
    log_evidence: float

    def midpoint(self, quantiles: np.ndarray) -> np.ndarray:
        """Positions, which may lie outside the range."""
        mass = self.weights.sum(0)[:: self.direction]
        return MIDPOINTS[np.searchsorted(mass.cumsum(), quantiles).clip(max=len(mass) - 1)]

    @cached_property
    def chances(self) -> np.ndarray:
        """Of the event in one more run, at each position."""
        by_curve = signal.fftconvolve(_curves().chance, self.weights, "valid", axes=1)
        return by_curve.sum(0)[:: self.direction]

    def last_under(self, rate: float, confidence: float) -> float:
        """The position up to which the chance is under `rate`. It may lie outside the range."""
        reach = np.where(_curves().chance < rate, _OFFSETS, -np.inf).max(1)
        limits = (MIDPOINTS + reach[:, None]).ravel()
        order = limits.argsort()
        limit = limits[order[np.searchsorted(self.weights.ravel()[order].cumsum(), 1 - confidence)]]
        return float(limit if self.direction == RISING else STEPS - limit)


def posterior(counts: Counts, direction: int) -> Posterior:
    curves = _curves()
    log_weights = np.repeat(curves.log_prior[:, None], len(MIDPOINTS), axis=1)
    for position, (events, runs) in counts.items():
        start = position if direction == RISING else STEPS - position
        offsets = np.s_[:, start : start + len(MIDPOINTS)]  # from the last midpoint to the first
        for number, table in [(events, curves.log_event), (runs - events, curves.log_none)]:
            if number:
                log_weights += number * table[offsets]
    highest = log_weights.max()
    weights = np.exp(log_weights[:, ::-1] - highest)
    return Posterior(direction, weights / weights.sum(), highest + np.log(weights.sum()))


def likelier(counts: Counts) -> tuple[Posterior, float]:
    """The posterior of the likelier direction, and its probability.

    Its rivals are the other direction, and a chance that is the same everywhere.
    """
    both = [posterior(counts, direction) for direction in (RISING, FALLING)]
    events, runs = total(counts)
    flat = special.betaln(events + 1, runs - events + 1)
    probabilities = special.softmax([*(each.log_evidence for each in both), flat])
    return both[probabilities[:2].argmax()], float(probabilities[:2].max())


def total(counts: Counts) -> Count:
    return Count(sum(c.events for c in counts.values()), sum(c.runs for c in counts.values()))


class _Curves(NamedTuple):
    log_prior: np.ndarray  # of a curve with one midpoint
    chance: np.ndarray  # by curve and offset, as the rest
    log_event: np.ndarray
    log_none: np.ndarray


@cache
def _curves() -> _Curves:
    rows = [(*ends, prior, width) for ends, prior in _PLATEAUS.items() for width in _WIDTHS]
    floor, ceiling, prior, width = np.array(rows).T[:, :, None]
    rise = ceiling - floor
    chance = floor + rise * special.expit(_OFFSETS / width + special.logit((0.5 - floor) / rise))
    chance = chance.clip(1e-12, 1 - 1e-12)
    log_prior = np.log(prior[:, 0] / (len(_WIDTHS) * len(MIDPOINTS)))
    return _Curves(log_prior, chance, np.log(chance), np.log1p(-chance))
