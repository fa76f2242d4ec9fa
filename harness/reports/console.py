"""The report in a terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ..store.model import Run
from .comparison import comparisons
from .groups import Group, grouped
from .summary import Summary, summaries
from .tables import cells, remarks

_MOST_LISTED = 5
_PIPE_WIDTH = 200


def plain_console() -> Console:
    """A console that prints users' text as it is, and squeezes no table that goes to a pipe."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def print_report(runs: Sequence[Run], pair: tuple[str, str] | None = None) -> None:
    console = plain_console()
    for group in grouped(runs):
        rows = summaries([group])
        console.print(f"\n{group.scenario} {group.label}", style="bold", soft_wrap=True)
        console.print(_table(rows))
        for comparison in comparisons(group, pair):
            console.print(comparison.verdict, style="bold", soft_wrap=True)
            for line in comparison.caveats:
                console.print(f"  {line}", soft_wrap=True)
        for row in rows:
            for line in _details(row, group):
                console.print(line, soft_wrap=True)


def _table(rows: Sequence[Summary]) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for number, heading in enumerate(cells(rows[0])):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*cells(row).values())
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
    reasons = Counter(run.tags.get("reason", "") for run in runs if run.outcome == "error")
    if reasons:
        yield f"Errors in {row.variant}, which repeating the sweep retries:"
        yield from (f"  {n:>3} x {reason}" for reason, n in reasons.most_common(_MOST_LISTED))
    if row.unfinished:
        yield f"Runs of {row.variant} that are still going or were interrupted: {row.unfinished}."
