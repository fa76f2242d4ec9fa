"""The report in a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ..store.model import Run
from .comparison import Comparison, comparisons
from .groups import Group
from .summary import Summary, summaries
from .tables import cells, remarks
from .versions import Across

_MOST_LISTED = 5
_PIPE_WIDTH = 200


def plain_console() -> Console:
    """A console that prints users' text as it is, and squeezes no table that goes to a pipe."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def print_report(groups: Sequence[Group], pair: tuple[str, str] | None = None) -> None:
    console = plain_console()
    for group in groups:
        rows = summaries([group])
        console.print(f"\n{group.scenario} {group.label}", style="bold", soft_wrap=True)
        console.print(_table(rows))
        _print_verdicts(console, comparisons(group, pair))
        for row in rows:
            for line in _details(row, group):
                console.print(line, soft_wrap=True)


def print_runs(groups: Sequence[Group]) -> None:
    """Padded by hand, since rich takes seconds over a table of thousands of rows."""
    for group in groups:
        rows = [("run", "variant", "seed", "outcome", ""), *map(_run_cells, group.runs)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        print(f"\n{group.scenario} {group.label}")
        for row in rows:
            print("  " + "  ".join(map(str.ljust, row, widths)).rstrip())


def _run_cells(run: Run) -> tuple[str, ...]:
    detail = run.tags.get("reason", "" if run.score is None else f"score {run.score:.3g}")
    if run.failed:
        detail = f"at step {run.onset_step}" + (f", {run.origin}" if run.origin else "")
    if run.warnings:
        detail = ", ".join(filter(None, [detail, f"warnings: {', '.join(run.warnings)}"]))
    return run.id[:12], run.variant, str(run.seed), run.outcome, detail


def print_across(across: Across, title: str) -> None:
    if not across.comparisons:
        return
    console = plain_console()
    console.print(f"\n{title}", style="bold", soft_wrap=True)
    for name, label in across.sides.items():
        console.print(f"  {name}: {label}", soft_wrap=True)
    _print_verdicts(console, across.comparisons)


def _print_verdicts(console: Console, found: Sequence[Comparison]) -> None:
    for comparison in found:
        console.print(comparison.verdict, style="bold", soft_wrap=True)
        for line in comparison.caveats:
            console.print(f"  {line}", soft_wrap=True)


def _table(rows: Sequence[Summary]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    # The rest already fills 80 columns.
    headings = [name for name in cells(rows[0]) if name != "warned" or any(r.warned for r in rows)]
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cells(row).get, headings))
    return table


def _details(row: Summary, group: Group) -> Iterator[str]:
    if row.origins:
        yield f"Where {row.variant} failed:"
        for found in row.origins[:_MOST_LISTED]:
            replay = f"python -m harness replay {found.example[:12]}"
            yield f"  {found.failures:>3} x {found.origin}    {replay}"
        if len(row.origins) > _MOST_LISTED:
            yield f"  and at {len(row.origins) - _MOST_LISTED} more places; --json lists them"
    yield from remarks(row)
    runs = group.variants[row.variant]
    if warned := next((run for run in runs if run.warnings and not run.failed), None):
        yield f"  The warnings of seed {warned.seed}: python -m harness replay {warned.id[:12]}"
    reasons = Counter(run.tags.get("reason", "") for run in runs if run.outcome == "error")
    if reasons:
        yield f"Errors in {row.variant}, which repeating the sweep retries:"
        yield from (f"  {n:>3} x {reason}" for reason, n in reasons.most_common(_MOST_LISTED))
    if row.unfinished:
        yield f"Runs of {row.variant} that are still going or were interrupted: {row.unfinished}."
