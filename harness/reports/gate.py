"""The gate for continuous integration."""

from collections.abc import Iterator, Sequence

from ..core.wording import counted
from ..store.model import Run
from .comparison import percent
from .groups import grouped
from .summary import summarise


def objections(runs: Sequence[Run], variants: Sequence[str], max_rate: float) -> Iterator[str]:
    """Why the gate fails, judging each scenario's latest sweep. With `variants`, only those."""
    groups = grouped(runs)
    having = {g.scenario for g in groups if not variants or g.variants.keys() & set(variants)}
    last_sweep = {group.scenario: group.requested for group in groups if group.scenario in having}
    latest = [group for group in groups if group.requested == last_sweep.get(group.scenario)]
    if not latest:
        yield "no run has ended"
    for group in latest:
        for variant in variants or group.variants:
            name = f"{group.scenario} {variant} [{group.settings}]"
            row = summarise(group, variant) if variant in group.variants else None
            if row and row.errors:
                yield f"{name}: {counted(row.errors, 'run')} ended in an error"
            if row is None or row.failure_rate is None:
                yield f"{name}: no run has ended"
            elif row.failure_rate > max_rate:
                yield f"{name}: {row.failed} of {row.runs} failed, above {percent(max_rate)}"
