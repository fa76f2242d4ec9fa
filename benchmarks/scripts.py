"""The cost of `explain`, and of starting up."""

import sys
from collections.abc import Iterator
from functools import partial

from .measuring import HARNESS, PROJECT, Ratio, in_turns, run, timed_run


def explain() -> Iterator[Ratio]:
    for what, options, arguments in [
        ("A healthy step under `explain`", [], "60 50 mlp"),
        ("An MLP's step under `--trace-all`", ["--trace-all"], "50 10 mlp"),
        ("A conv net's step under `--trace-all`", ["--trace-all"], "20 3 convolutional"),
    ]:
        script = [str(PROJECT / "train.py"), *arguments.split()]
        ours, theirs = in_turns(
            5,
            partial(_step_milliseconds, *HARNESS, "explain", *options, *script),
            partial(_step_milliseconds, sys.executable, *script),
            pick=min,
        )
        yield Ratio(what, "the script alone", ours, theirs, unit="ms")


def startup() -> Iterator[Ratio]:
    commands = {
        "--help": 0,
        "list": 0,
        "scenario=nber_los": 2,
        "scenario=nber_loss variant=save": 2,
    }
    measures = [partial(timed_run, *HARNESS, *c.split(), status=s) for c, s in commands.items()]
    torch, *ours = in_turns(5, partial(timed_run, sys.executable, "-c", "import torch"), *measures)
    for command, taken in zip(commands, ours, strict=True):
        yield Ratio(f"`{command}`", "importing torch", taken, torch)


def _step_milliseconds(*command: str) -> float:
    return 1000 * float(run(*command).split()[0])
