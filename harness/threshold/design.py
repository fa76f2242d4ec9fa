"""Choosing the next runs, as the continual reassessment method of dose finding does.

The choice rests on the outcomes so far and nothing else: not on the budget, the workers or the
store. So a search that is repeated, resumed or given more runs asks for the same runs again.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from .posterior import RISING
from .response import Response, Trial, failing, stalling
from .scale import STEPS, Scale
from .turns import SUSPECT, Turn

SCAN = 7  # runs in the first batch, spread over the range
_SMALLEST_BATCH = 3
# Runs go where the predicted chance is one of these. At a sharp edge, that cuts what is left
# into four. At a gradual one, it measures the slope as well as the midpoint. The last
# shows where the event is rare.
_LEVELS = (0.5, 0.2, 0.8, 0.5, 0.04)
_LEEWAY = 0.06  # in that chance, for the sake of a round value
_LIKELY = 0.6  # a direction that is worth following


def next_batch(scale: Scale, trials: Sequence[Trial]) -> list[int]:
    """The positions of the next runs. There are none once every edge is as narrow as it can be."""
    if not trials:
        ends = [0, STEPS]
        inner = np.linspace(0, STEPS, SCAN)[1:-1]
        return sorted(ends + [scale.choose(at, at - STEPS / 40, at + STEPS / 40) for at in inner])

    responses = [failing(scale, trials)]
    if any(trial.outcome == "stalled" for trial in trials):
        responses.append(stalling(scale, trials))
    wishes = [found for response in responses if (found := [*_wishes(response)])]
    if not wishes:
        return []
    batch = []
    for number in range(len(trials), len(trials) + max(_SMALLEST_BATCH, len(trials) // 8)):
        turn, which = divmod(number, len(wishes))
        batch.append(wishes[which][turn % len(wishes[which])])
    return batch


def _wishes(response: Response) -> Iterator[int]:
    """The positions that would say most of it, to be taken in turn."""
    for part in response.parts:
        if part.is_settled:
            continue
        if part.trend < _LIKELY:
            yield from _spread(part)
        else:
            yield from (_where_chance_is(level, part) for level in _LEVELS)
        if part.turn and part.turn.evidence >= SUSPECT:
            yield _test_of(part.turn, part)


def _where_chance_is(level: float, part: Response) -> int:
    chances = part.fit.chances[part.first : part.last + 1].round(9)
    misses = abs(chances - level)
    target = misses.argmin()
    if (level > chances.max()) or (level < chances.min()):  # go to that end, not onto its plateau
        is_high = (level > chances.max()) == (part.fit.direction == RISING)
        return part.last if is_high else part.first
    near = part.first + np.flatnonzero(misses <= max(min(_LEEWAY, level / 2), misses[target]))
    return part.scale.choose(part.first + int(target), near[0], near[-1])


def _spread(part: Response) -> list[int]:
    """With no trend, the ends bound it best. The widest gaps may hide a window."""
    gaps = sorted(pairwise(sorted(part.counts)), key=lambda gap: gap[0] - gap[1])
    middles = [
        part.scale.choose((low + high) / 2, (2 * low + high) / 3, (low + 2 * high) / 3)
        for low, high in gaps[:2]
    ]
    return [part.last, *middles[:1], part.first, *middles[1:]]


def _test_of(turn: Turn, part: Response) -> int:
    """In the stretch on whose few runs the turn rests."""
    sides = turn.weaker.before, turn.weaker.after
    thinner = min(sides, key=lambda side: sum(part.counts[at].runs for at in side))
    return min(thinner, key=lambda at: part.counts[at].runs)
