"""Two variants, or two versions of one, on the same seeds, and the verdict in words."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..core.wording import counted
from ..store.model import Run
from . import statistics
from .groups import Group
from .statistics import Difference


@dataclass(frozen=True)
class Comparison:
    first: str
    second: str
    pairs: int  # seeds on which both have a result
    first_failed: int
    second_failed: int
    only_first: int
    only_second: int
    first_stalled: int
    second_stalled: int
    p_value: float
    score_gain: Difference | None  # second minus first, where both have a score
    left_out: int = 0  # seeds on which either ended in an error

    @property
    def is_conclusive(self) -> bool:
        return self.p_value < statistics.SIGNIFICANCE

    @property
    def verdict(self) -> str:
        """One sentence."""
        if not self.pairs:
            return f"No verdict: no seed has ended under both {self.first} and {self.second}."
        test = f"paired exact test, p = {self.p_value:.2g}"
        if not self.is_conclusive:
            return (
                f"Inconclusive: {self.first} failed on {self.first_failed} of {self.pairs} seeds "
                f"and {self.second} on {self.second_failed} ({test})."
            )
        (fewer, better), (more, worse) = sorted(
            [(self.first_failed, self.first), (self.second_failed, self.second)]
        )
        return (
            f"{better} fails less often than {worse}: {fewer} against {more} failures on the same "
            f"{self.pairs} seeds ({test})."
        )

    @property
    def caveats(self) -> list[str]:
        """What the verdict does not prove, and whether the variants learn."""
        if not self.pairs:
            return []
        lines = [] if self.is_conclusive else [self._what_would_settle_it()]
        if 0 in (self.first_failed, self.second_failed):
            bound = statistics.wilson(0, self.pairs)[1]
            lines.append(f"0 of {self.pairs} still allows a true failure rate of {percent(bound)}.")
        if self.left_out:
            lines.append(f"This leaves out {counted(self.left_out, 'seed')} with an error.")
        lines += [
            f"{name} stalled on {count} of {self.pairs} seeds: it stayed finite there, but did "
            "not learn."
            for name, count in [
                (self.first, self.first_stalled),
                (self.second, self.second_stalled),
            ]
            if count
        ]
        return [*lines, self._scores()]

    def _what_would_settle_it(self) -> str:
        seeds = statistics.seeds_to_settle(self.only_first, self.only_second, self.pairs)
        if seeds is None:
            return "The failures so far show no difference that more seeds would confirm."
        return f"If these rates hold, about {seeds} seeds would settle it (80% power)."

    def _scores(self) -> str:
        gain = self.score_gain
        if gain is None:
            return "Score difference: 0 pairs, since no seed has a score under both."
        lead = f"Score, {self.second} minus {self.first}: {gain.mean:+.3g}"
        if gain.low is None:
            return f"{lead}, from 1 pair, which gives no interval."
        return f"{lead} (95% interval {gain.low:+.3g} to {gain.high:+.3g}, {gain.pairs} pairs)."


def compare(group: Group, first: str, second: str) -> Comparison:
    return compare_runs(first, group.variants[first], second, group.variants[second])


def compare_runs(
    first: str, first_runs: Sequence[Run], second: str, second_runs: Sequence[Run]
) -> Comparison:
    seconds = {run.seed: run for run in second_runs}
    both = [(a, seconds[a.seed]) for a in first_runs if a.seed in seconds]
    pairs = [(a, b) for a, b in both if a.is_counted and b.is_counted]
    only_first = sum(a.failed and not b.failed for a, b in pairs)
    only_second = sum(b.failed and not a.failed for a, b in pairs)
    gains = [b.score - a.score for a, b in pairs if a.score is not None and b.score is not None]
    return Comparison(
        first,
        second,
        pairs=len(pairs),
        first_failed=sum(a.failed for a, _ in pairs),
        second_failed=sum(b.failed for _, b in pairs),
        only_first=only_first,
        only_second=only_second,
        first_stalled=sum(a.outcome == "stalled" for a, _ in pairs),
        second_stalled=sum(b.outcome == "stalled" for _, b in pairs),
        p_value=statistics.mcnemar(only_first, only_second),
        score_gain=statistics.paired_difference([gain for gain in gains if math.isfinite(gain)]),
        left_out=sum("error" in (a.outcome, b.outcome) for a, b in both),
    )


def comparisons(group: Group, chosen: tuple[str, str] | None = None) -> list[Comparison]:
    pairs = [chosen] if chosen else group.usual_pairs
    return [compare(group, *pair) for pair in pairs if group.variants.keys() >= set(pair)]


def percent(share: float) -> str:
    """With a decimal where rounding would say none or all."""
    return f"{share:.1%}" if 0 < min(share, 1 - share) < 0.01 else f"{share:.0%}"
