"""The order in which pages show a store's scenarios and their settings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from .by_value import ByValue
from .groups import Group


@dataclass(frozen=True)
class Sweeps:
    """One scenario's groups."""

    scenario: str
    latest: list[Group]  # all that its last sweep asked for, the worst first
    earlier: list[Group]  # the newest sweep first, and within one the worst
    searched: list[Group]  # the values that only a search has tried, in their order

    @property
    def groups(self) -> list[Group]:
        return [*self.latest, *self.earlier, *self.searched]


def by_scenario(groups: Sequence[Group]) -> list[Sweeps]:
    """The scenario that was last swept comes first."""
    names = dict.fromkeys(group.scenario for group in sorted(groups, key=lambda g: -g.requested))
    return [_sweeps(name, [g for g in groups if g.scenario == name]) for name in names]


def _sweeps(scenario: str, groups: Sequence[Group]) -> Sweeps:
    ordered = ByValue.of(groups).groups
    swept = [group for group in ordered if not group.is_searched]
    swept.sort(key=lambda group: (group.requested, _severity(group)), reverse=True)
    count = sum(group.requested == swept[0].requested for group in swept)
    return Sweeps(scenario, swept[:count], swept[count:], [g for g in ordered if g.is_searched])


def _severity(group: Group) -> list[list[float]]:
    """Its variants' shares of failures, the highest first. Then of stalls, errors and warnings."""
    shares = []
    for runs in group.variants.values():
        ended = Counter(run.outcome for run in runs)
        results = sum(run.is_counted for run in runs) or 1
        warned = sum(bool(run.warnings) for run in runs)
        counts = ended["nonfinite"], ended["stalled"], ended["error"], warned
        shares.append([count / results for count in counts])
    return [sorted(filter(None, kind), reverse=True) for kind in zip(*shares, strict=True)]
