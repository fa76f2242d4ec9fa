"""Whole sweep processes, each on a new store."""

import sys
from collections.abc import Iterator

from .measuring import HARNESS, Ratio, fresh_project, timed_run


def against_plain_script() -> Iterator[Ratio]:
    ours = _from_scratch(*HARNESS, "scenario=small", "variant=safe", "seed=0..19", "workers=2")
    theirs = _from_scratch(sys.executable, "plain_sweep.py")
    against = "a script that logs at every step"
    yield Ratio("A sweep of 20 seeds, 600 steps each", against, ours, theirs, as_speedup=True)


def two_workers() -> Iterator[Ratio]:
    sweep = (*HARNESS, "scenario=renlu_vgg11", "seed=0..19")
    two, one = _from_scratch(*sweep, "workers=2"), _from_scratch(*sweep, "workers=1")
    yield Ratio("The `renlu_vgg11` sweep on 2 workers", "1 worker", two, one, as_speedup=True)


def _from_scratch(*command: str) -> float:
    with fresh_project():
        return timed_run(*command)
