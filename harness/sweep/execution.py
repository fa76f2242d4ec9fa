"""A sweep, as a function from run specs to results."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from ..core.runs import RunResult, RunSpec
from ..store.location import Location
from ..store.model import Run
from ..store.reader import Reader
from ..store.writer import Writer
from .launching.dispatch import launch
from .launching.launcher import SweepTask
from .launching.placement import is_cluster
from .launching.preflight import check_targets
from .launching.provenance import sweep_provenance
from .launching.supervisor import Listener
from .launching.workers import call_in_subprocess
from .planning.plan import Options


@dataclass(frozen=True)
class SweepResult:
    runs: list[Run]  # what the store now holds for the specs, whichever sweep made it
    made: list[RunResult]  # of the runs that the store lacked, in the specs' order


def sweep(
    specs: Sequence[RunSpec], options: Options, location: Location, listener: Listener | None = None
) -> SweepResult:
    """Make those of `specs` that have not ended in the store at `location`.

    Raises:
        UsageError: before any run, if the scenario's code or the store cannot be used.
    """
    writer, warnings = _check_and_open(specs, location)
    if location.file and options.hydra_launcher and is_cluster(options.hydra_launcher):
        warnings.append(
            f"the store {location} is SQLite, which jobs on several machines cannot share safely. "
            "Set MLFLOW_TRACKING_URI to an MLflow server."
        )
    stored = Reader(location).runs()
    ended = set() if options.force else {run.key for run in stored if run.is_counted}
    missing = [spec for spec in specs if spec.key not in ended]
    if listener:
        for warning in warnings:
            listener.warn(warning)
        listener.starting(len(missing), len(specs) - len(missing), location)
    # Going back to earlier settings makes them the latest, though no run may be left to make.
    requested, pools = str(int(time.time() * 1000)), {run.key[:2]: run for run in stored}
    for pool in {spec.key[:2] for spec in specs} & pools.keys():
        writer.mark_requested(pools[pool], requested)

    made = []
    if missing:
        provenance = {**sweep_provenance(missing[0].import_roots[0]), "requested": requested}
        task = SweepTask(missing, provenance, options.time_limit, location, listener)
        made = launch(task, options)
    wanted = {spec.key for spec in specs}
    return SweepResult([run for run in Reader(location).runs() if run.key in wanted], made)


def _check_and_open(specs: Sequence[RunSpec], location: Location) -> tuple[Writer, list[str]]:
    """Check the scenario's code while the store is opened, and upload what was left waiting."""
    distinct = list({(spec.scenario, spec.settings, spec.variant): spec for spec in specs}.values())
    background = ThreadPoolExecutor(1)
    checked = background.submit(call_in_subprocess, check_targets, distinct)
    background.shutdown(wait=False)
    writer = Writer(location, go_ahead=checked.result)
    checked.result()
    for spec in distinct:
        writer.experiment(spec.scenario)
    return writer, list(writer.deliver_abandoned())
