"""Ten times the usual work."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from .measuring import ENVIRONMENT, HARNESS, Ratio, fresh_project


class Cost(NamedTuple):
    seconds: float
    stored_megabytes: float
    peak_megabytes: float  # of the sweep's largest process


def tenfold() -> Iterator[Ratio]:
    for what, against, usual, large in [
        ("200 seeds", "20 seeds", ["seed=0..19"], ["seed=0..199"]),
        (
            "20,000 steps",
            "2,000 steps",
            ["seed=0..1", "scenario.steps=2000"],
            ["seed=0..1", "scenario.steps=20000"],
        ),
    ]:
        base, cost = _sweep(usual), _sweep(large)
        yield Ratio(f"Time for {what}", against, cost.seconds, base.seconds, 10)
        stored = cost.stored_megabytes, base.stored_megabytes
        yield Ratio(f"Stored bytes for {what}", against, *stored, 10, unit="MB")
        peaks = cost.peak_megabytes, base.peak_megabytes
        yield Ratio(f"Peak memory for {what}", against, *peaks, 1.1, unit="MB")


def _sweep(overrides: list[str]) -> Cost:
    with fresh_project():
        started, peak = time.perf_counter(), 0
        command = [*HARNESS, "scenario=small", "variant=safe", *overrides]
        quiet = subprocess.DEVNULL
        sweep = psutil.Popen(command, env=ENVIRONMENT, stdout=quiet, stderr=quiet)
        while sweep.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # Workers, and the sweep itself. The server that they fork from never grows.
                workers = [worker for child in sweep.children() for worker in child.children()]
                peak = max(peak, *(process.memory_info().rss for process in [sweep, *workers]))
            time.sleep(0.2)
        assert sweep.returncode == 0
        files = [Path("mlflow.db"), *Path("mlruns").rglob("*.*")]
        stored = sum(file.stat().st_size for file in files)
        return Cost(time.perf_counter() - started, stored / 1e6, peak / 1e6)
