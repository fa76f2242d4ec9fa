"""The statistics behind every table and verdict. Intervals are 95%, and tests two-sided."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

SIGNIFICANCE = 0.05
POWER = 0.8
_MOST_SEEDS = 100_000


@dataclass(frozen=True)
class Difference:
    mean: float
    low: float | None  # one pair gives no interval
    high: float | None
    pairs: int


@dataclass(frozen=True)
class Survival:
    """From each of `steps` on, the share of runs still finite, and its band."""

    steps: list[int]
    share: list[float]
    low: list[float]
    high: list[float]


def wilson(failed: int, runs: int) -> tuple[float, float]:
    interval = stats.binomtest(failed, runs).proportion_ci(method="wilson")
    return float(interval.low), float(interval.high)


def mcnemar(only_first: int, only_second: int) -> float:
    """The exact paired test, from the seeds on which just one of two variants failed."""
    discordant = only_first + only_second
    return float(stats.binomtest(only_first, discordant).pvalue) if discordant else 1.0


def seeds_to_settle(only_first: int, only_second: int, pairs: int) -> int | None:
    """About how many seeds give that test 80% power, if the rates seen so far are the true ones."""
    if only_first == only_second:
        return None
    discordant = only_first + only_second
    majority = max(only_first, only_second) / discordant
    seeds = pairs + 1
    while seeds <= _MOST_SEEDS:
        counts = np.arange(1, seeds + 1)
        critical = stats.binom.isf(SIGNIFICANCE / 2, counts, 0.5)
        rejects = stats.binom.sf(critical, counts, majority)
        if stats.binom.pmf(counts, seeds, discordant / pairs) @ rejects >= POWER:
            return seeds
        seeds = max(seeds + 1, round(seeds * 1.05))
    return None


def paired_difference(differences: Sequence[float]) -> Difference | None:
    """The mean of the differences, with Student's interval."""
    pairs = len(differences)
    if pairs == 0:
        return None
    mean = float(np.mean(differences))
    if pairs == 1:
        return Difference(mean, None, None, pairs)
    error = np.std(differences, ddof=1) / math.sqrt(pairs)
    margin = float(stats.t.ppf(1 - SIGNIFICANCE / 2, pairs - 1) * error)
    return Difference(mean, mean - margin, mean + margin, pairs)


def kaplan_meier(onsets: Sequence[int], censored: Sequence[int]) -> Survival:
    """`censored` holds the last steps of the runs that ended finite."""
    import warnings

    curve = stats.ecdf(stats.CensoredData(uncensored=onsets, right=censored)).sf
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        band = curve.confidence_interval(method="log-log")
    share = np.r_[1.0, curve.probabilities]
    low, high = np.r_[np.nan, band.low.probabilities], np.r_[np.nan, band.high.probabilities]
    # Greenwood's band is undefined while none or all have failed. Wilson's still says how little
    # that proves.
    runs = len(onsets) + len(censored)
    low = np.where(share == 1, wilson(runs, runs)[0], np.where(share == 0, 0.0, low))
    high = np.where(share == 1, 1.0, np.where(share == 0, wilson(0, runs)[1], high))
    return Survival([0, *map(int, curve.quantiles)], share.tolist(), low.tolist(), high.tolist())
