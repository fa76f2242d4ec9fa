"""`prune`: free the files of runs that were replaced."""

from argparse import Namespace

from rich.filesize import decimal

from ..core.wording import counted
from ..store.location import Location
from ..store.pruning import prune
from ..store.reader import Reader


def run(options: Namespace) -> int:
    sizes = []
    for freed in prune(Reader(Location.current())):
        sizes.append(sum(freed.sizes.values()))
        old, names = freed.run, ", ".join(freed.sizes)
        what = f"{old.scenario} {old.variant} seed {old.seed}, run {old.id[:12]}"
        print(f"Removed {decimal(sizes[-1])} of {what}: {names}")
    if sizes:
        print(f"Freed {decimal(sum(sizes))} from {counted(len(sizes), 'replaced run')}.")
    else:
        print("Nothing to remove: no replaced run has files.")
    return 0
