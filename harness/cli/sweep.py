"""The main job: plan a sweep, make the runs that the store lacks, and print the verdict."""

import time
from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ..core.runs import RunSpec
from ..core.wording import counted
from ..store.location import Location
from ..sweep.planning.catalog import Catalog
from .output import say

if TYPE_CHECKING:
    from ..store.writer import Writer
    from ..sweep.planning.plan import Plan


def run(options: Namespace) -> int:
    catalog = Catalog.discover(options.config_dir)
    for word in options.overrides:  # the commonest slip, caught before anything slow is imported
        key, _, name = word.partition("=")
        if key == "scenario" and name.isidentifier():
            catalog.file_of(name)
    location = Location.current()

    from ..sweep.launching.placement import device_for
    from ..sweep.launching.workers import warm_up
    from ..sweep.planning.composing import hydra_session
    from ..sweep.planning.plan import plan

    with hydra_session(catalog):
        planned = plan(options.overrides, catalog, device_for)
        if options.cfg:
            return _print_config(planned.jobs[0].spec)
        warm_up()
        return _sweep(planned, location)


def _sweep(plan: "Plan", location: Location) -> int:
    from ..store.reader import Reader
    from ..sweep.launching import dispatch
    from ..sweep.launching.launcher import SweepTask
    from ..sweep.launching.placement import is_cluster
    from ..sweep.launching.provenance import sweep_provenance
    from .progress import Display

    config = plan.config
    if location.file and is_cluster(config):
        say(
            f"warning: the store {location} is SQLite, which jobs on several machines cannot share "
            "safely. Set MLFLOW_TRACKING_URI to an MLflow server."
        )
    writer = _check_and_open([job.spec for job in plan.jobs], location)
    stored = Reader(location).runs()
    ended = set() if config.force else {run.key for run in stored if run.is_counted}
    jobs = [job for job in plan.jobs if job.spec.key not in ended]
    skipped = len(plan.jobs) - len(jobs)
    say(
        f"{counted(len(jobs), 'run')} to make, into {location}."
        + (f" {skipped} already ended; force=true repeats ended runs." if skipped else "")
    )
    # Going back to earlier settings makes them the latest, though no run may be left to make.
    requested, pools = str(int(time.time() * 1000)), {run.key[:2]: run for run in stored}
    for pool in {job.spec.key[:2] for job in plan.jobs} & pools.keys():
        writer.mark_requested(pools[pool], requested)

    specs = [job.spec for job in jobs]
    results = []
    if jobs:
        with Display(len(jobs)) as display:
            provenance = {**sweep_provenance(specs[0].import_roots[0]), "requested": requested}
            task = SweepTask(specs, provenance, config.time_limit, location, display)
            results = dispatch.launch(config, jobs, task)

    from ..reports.console import print_report

    wanted = {job.spec.key for job in plan.jobs}
    print_report([run for run in Reader(location).runs() if run.key in wanted])
    return int(any(result.outcome == "error" for result in results))


def _check_and_open(specs: Sequence[RunSpec], location: Location) -> "Writer":
    """Check the scenario's code while the store is opened, and deliver what was left waiting."""
    from ..store.writer import Writer
    from ..sweep.launching.preflight import check_targets
    from ..sweep.launching.workers import call_in_subprocess

    distinct = list({(spec.scenario, spec.settings, spec.variant): spec for spec in specs}.values())
    checker = ThreadPoolExecutor(1)
    checked = checker.submit(call_in_subprocess, check_targets, distinct)
    checker.shutdown(wait=False)
    writer = Writer(location, go_ahead=checked.result)
    checked.result()
    for spec in distinct:
        writer.experiment(spec.scenario)
    for trouble in writer.deliver_abandoned():
        say(f"warning: {trouble}")
    return writer


def _print_config(spec: RunSpec) -> int:
    import yaml

    print(yaml.safe_dump({"scenario": spec.config}, sort_keys=False, allow_unicode=True), end="")
    return 0
