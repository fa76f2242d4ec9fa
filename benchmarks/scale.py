"""Ten times the usual work."""

import re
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
        base, cost = (_sweep(["variant=safe", *words]) for words in (usual, large))
        yield Ratio(f"Time for {what}", against, cost.seconds, base.seconds)
        stored = cost.stored_megabytes, base.stored_megabytes
        yield Ratio(f"Stored bytes for {what}", against, *stored, unit="MB")
        peaks = cost.peak_megabytes, base.peak_megabytes
        yield Ratio(f"Peak memory for {what}", against, *peaks, unit="MB")


def large_failure() -> Iterator[Ratio]:
    failing, healthy = (
        _sweep([f"variant={name}", "seed=0"], "large") for name in ("naive", "safe")
    )
    peaks = failing.peak_megabytes, healthy.peak_megabytes
    what = "Peak memory of a failing task with 100M parameters"
    yield Ratio(what, "a healthy one", *peaks, unit="MB")


def _sweep(overrides: list[str], scenario: str = "small") -> Cost:
    with fresh_project():
        started, peak = time.perf_counter(), 0
        command = [*HARNESS, f"scenario={scenario}", *overrides]
        quiet = subprocess.DEVNULL
        sweep = psutil.Popen(command, env=ENVIRONMENT, stdout=quiet, stderr=quiet)
        while sweep.poll() is None:
            with suppress(psutil.NoSuchProcess, OSError):
                # All but the server that workers fork from, which never grows.
                forks = [fork for child in sweep.children() for fork in child.children(True)]
                peak = max(peak, *map(_peak_bytes, [sweep, *forks]))
            time.sleep(0.2)
        assert sweep.returncode == 0
        files = [Path("mlflow.db"), *Path("mlruns").rglob("*.*")]
        stored = sum(file.stat().st_size for file in files)
        return Cost(time.perf_counter() - started, stored / 1e6, peak / 1e6)


def _peak_bytes(process: psutil.Process) -> int:
    """Linux keeps the high-water mark, so a peak between two looks still counts."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return 1024 * int(found[1]) if found else 0
