"""`threshold` on simulated responses, whose truth is known: python -m benchmarks.threshold"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit, ndtr

from harness.threshold.design import next_batch
from harness.threshold.findings import Finding, finding
from harness.threshold.response import Trial, failing
from harness.threshold.scale import STEPS, Scale

Chance = Callable[[float], float]

UNIT = Scale(0.0, 1.0)
# The chance of failure, by the distance from the edge in units of the edge's width. That width
# is the stretch in which the chance goes from 10% to 90%.
LINKS: dict[str, Chance] = {
    "step": lambda z: float(z > 0),
    "logistic": lambda z: float(expit(4.394 * z)),
    "probit": lambda z: float(ndtr(2.563 * z)),
}
_GRID = [round(at) for at in np.linspace(0, STEPS, 7) for _ in range(20)]


@dataclass(frozen=True)
class Performance:
    coverage: float
    width: float  # the median interval, as a share of the range
    grid_width: float  # the same from 7 values by 20 seeds, under the same fit
    rare_given: float
    rare_true: float  # among those given


def simulated(chance: Chance, random: np.random.Generator, runs: int = 45) -> list[Trial]:
    trials: list[Trial] = []
    while len(trials) < runs and (batch := next_batch(UNIT, trials)):
        trials += [_trial(position, chance, random) for position in batch[: runs - len(trials)]]
    return trials


def performance(link: Chance, width: float, searches: int) -> Performance:
    """With the edge anywhere in the range, and facing either way."""
    random, intervals, grids, rare = np.random.default_rng(0), [], [], []
    edges = random.random(searches)
    for edge in edges:
        chance = _placed(link, edge, width * random.choice([-1, 1]))
        found = finding(failing(UNIT, simulated(chance, random)))
        intervals.append(_interval(found))
        grids.append(_interval(finding(failing(UNIT, [_trial(a, chance, random) for a in _GRID]))))
        rare += [chance(found.rare.value) < found.rare.rate] if found.rare else []
    lows, highs = np.transpose(intervals)
    return Performance(
        float(np.mean((lows <= edges) & (edges <= highs))),
        float(np.median(highs - lows)),
        float(np.median(np.diff(grids))),
        len(rare) / searches,
        float(np.mean(rare)),
    )


def _placed(link: Chance, edge: float, width: float) -> Chance:
    return lambda value: link((value - edge) / width)


def _trial(position: int, chance: Chance, random: np.random.Generator) -> Trial:
    fails = random.random() < chance(UNIT.values[position])
    return Trial(position, "nonfinite" if fails else "healthy")


def _interval(found: Finding) -> tuple[float, float]:
    """An end that is not given stands for the end of the range."""
    return found.half.low or 0.0, 1.0 if found.half.high is None else found.half.high


def main() -> None:
    print("| Response | Edge | Coverage | Interval | Grid's | Rare value given | And true |")
    print("|---" * 7 + "|")
    widths = [(name, width) for name in ("logistic", "probit") for width in (0.02, 0.1, 0.3)]
    for name, width in [("step", 0.0), *widths]:
        found = performance(LINKS[name], width or 1, searches=200)
        shares = [f"{found.coverage:.1%}", f"{found.width:.1%}", f"{found.grid_width:.1%}"]
        shares += [f"{found.rare_given:.0%}", f"{found.rare_true:.0%}"]
        print(f"| {name} | {width:.0%} | {' | '.join(shares)} |", flush=True)


if __name__ == "__main__":
    main()
