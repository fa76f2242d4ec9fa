"""`runs`: a line for each stored run."""

from argparse import Namespace

from ..store.location import Location
from ..store.reader import Reader
from .output import say
from .report import only


def run(options: Namespace) -> int:
    reader = Reader(Location.current())
    runs = only(reader.runs(), "scenario", options.scenario)
    if not runs:
        say(f"{reader.location} holds no runs.")

    from ..reports.console import print_runs
    from ..reports.groups import grouped

    print_runs(grouped(runs))
    return 0
