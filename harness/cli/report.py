"""`report`: what the store says."""

from argparse import Namespace
from collections.abc import Sequence

from ..core.errors import UsageError, unknown
from ..core.wording import counted
from ..store.location import Location
from ..store.model import Run
from ..store.outbox import count_waiting
from ..store.reader import Reader
from .output import check_writable, say


def run(options: Namespace) -> int:
    max_rate = options.max_failure_rate
    if max_rate is not None and not 0 <= max_rate <= 1:
        raise UsageError(f"--max-failure-rate is a share from 0 to 1, not {max_rate}.")
    check_writable(options.html)
    reader = Reader(Location.current())
    of_scenarios = _only(reader.runs(), "scenario", options.scenario)
    runs = _only(of_scenarios, "variant", options.variant)
    pair = tuple(options.compare) if options.compare else None
    _only(runs, "variant", pair)
    if waiting := count_waiting(reader.location.outbox):
        say(f"The store still lacks {counted(waiting, 'ended run')}, which any sweep delivers.")
    if not runs:
        say(
            f"{reader.location} holds no runs. Try: python -m harness scenario=nber_loss seed=0..19"
        )

    from ..reports import console, gate, groups, summary, tables

    if options.json or options.csv:
        rows = summary.summaries(groups.grouped(runs))
        print(tables.as_json(rows) if options.json else tables.as_csv(rows), end="")
    elif options.html:
        from ..reports.html import page

        options.html.write_text(page(reader, runs, pair), encoding="utf-8")
        say(f"Wrote {options.html}.")
    else:
        console.print_report(runs, pair)

    if max_rate is None:
        return 0
    objections = list(gate.objections(of_scenarios, options.variant or [], max_rate))
    say("\n".join(f"Gate failed: {objection}." for objection in objections) or "Gate passed.")
    return int(bool(objections))


def _only(runs: list[Run], kind: str, names: Sequence[str] | None) -> list[Run]:
    known = {run.params[kind] for run in runs}
    for name in names or []:
        if known and name not in known:
            raise UsageError(f"in the store, {unknown(kind, name, known)}")
    return [run for run in runs if not names or run.params[kind] in names]
