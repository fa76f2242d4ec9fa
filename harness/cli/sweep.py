"""The main job: plan a sweep, make the runs that the store lacks, and print the verdict."""

from argparse import Namespace
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TYPE_CHECKING

from ..errors import StoreError
from ..planning.catalog import Catalog
from ..runs import RunSpec
from ..store.location import Location
from .output import say

if TYPE_CHECKING:
    from omegaconf import DictConfig

    from ..planning.plan import Plan
    from ..store.model import Run
    from ..store.writer import Writer


def run(options: Namespace) -> int:
    catalog = Catalog.discover(options.config_dir)
    for word in options.overrides:  # the commonest slip, caught before anything slow is imported
        key, _, name = word.partition("=")
        if key == "scenario" and name.isidentifier():
            catalog.file_of(name)
    location = Location.current()

    from ..launching.workers import warm_up
    from ..planning.composing import hydra_session
    from ..planning.plan import plan

    with hydra_session(catalog):
        planned = plan(options.overrides, catalog, _device)
        if options.cfg:
            return _print_config(planned.jobs[0].spec)
        warm_up()
        return _sweep(planned, location)


def _sweep(plan: "Plan", location: Location) -> int:
    from ..launching import dispatch
    from ..launching.launcher import SweepTask
    from ..launching.provenance import sweep_provenance
    from ..store.reader import Reader
    from .progress import Display

    config = plan.config
    if location.file and dispatch.is_cluster(config):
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
        f"{len(jobs)} runs to make, into {location}."
        + (f" {skipped} have already ended; force=true repeats them." if skipped else "")
    )
    _keep_latest(plan, stored, writer)

    specs = [job.spec for job in jobs]
    results = []
    if jobs:
        with Display(len(jobs)) as display:
            provenance = sweep_provenance(specs[0].import_roots[0])
            task = SweepTask(specs, provenance, config.time_limit, location, display)
            results = dispatch.launch(config, jobs, task)

    from ..reports.console import print_report

    wanted = {job.spec.key for job in plan.jobs}
    print_report([run for run in Reader(location).runs() if run.key in wanted])
    return int(any(result.outcome == "error" for result in results))


def _device(config: "DictConfig") -> str:
    from ..launching import dispatch
    from ..launching.devices import choose_device

    if config.device == "cpu":
        return "cpu"
    if dispatch.is_cluster(config):  # the GPUs are elsewhere
        return "cuda" if config.device == "cuda" or dispatch.asks_for_gpus(config) else "cpu"
    return choose_device(config.device, _gpu_count())


@cache
def _gpu_count() -> int:
    from ..launching.devices import has_gpu_driver
    from ..launching.preflight import count_gpus
    from ..launching.workers import call_apart

    return call_apart(count_gpus) if has_gpu_driver() else 0


def _check_and_open(specs: Sequence[RunSpec], location: Location) -> "Writer":
    """Check the scenario's code while the store is opened, and deliver what was left waiting."""
    from ..launching.preflight import check_targets
    from ..launching.workers import call_apart
    from ..store.outbox import abandoned
    from ..store.writer import Writer

    distinct = list({(spec.scenario, spec.settings, spec.variant): spec for spec in specs}.values())
    checker = ThreadPoolExecutor(1)
    checked = checker.submit(call_apart, check_targets, distinct)
    checker.shutdown(wait=False)
    writer = Writer(location, go_ahead=checked.result)
    checked.result()
    for spec in distinct:
        writer.experiment(spec.scenario)
    for parcel in abandoned(location.outbox):
        try:
            writer.deliver(parcel)
            parcel.discard()
        except StoreError as error:  # one run that the store refuses must not block all others
            say(f"warning: an earlier run still waits in {parcel.folder}: {error}")
    return writer


def _keep_latest(plan: "Plan", stored: "Sequence[Run]", writer: "Writer") -> None:
    """Going back to earlier settings makes them the latest, though no run may be left to make."""
    from ..store.model import latest_settings

    latest = latest_settings(stored)
    asked = {job.spec.key[:2] for job in plan.jobs}
    for scenario, settings in {job.spec.scenario: job.spec.settings for job in plan.jobs}.items():
        run = next((run for run in stored if run.key[:2] == (scenario, settings)), None)
        if run and (scenario, latest[scenario]) not in asked:
            writer.mark_requested(run)


def _print_config(spec: RunSpec) -> int:
    import yaml

    print(yaml.safe_dump({"scenario": spec.config}, sort_keys=False, allow_unicode=True), end="")
    return 0
