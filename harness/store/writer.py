"""Delivering parcels to MLflow. Every step of a delivery may safely be done twice."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .. import artifacts
from ..errors import StoreError
from ..journal import read_rows
from ..runs import RunResult, RunSpec
from . import keys
from .bulk import insert_steps
from .client import as_run, check_reachable, connect, explained, load_mlflow, log_steps
from .creation import creation_lock, prepare_sqlite
from .location import Location
from .model import RUNNING, Run
from .outbox import Parcel, abandoned

_STEPS_A_BATCH = 330  # three metrics each, and MLflow takes 1,000 at a time
_STEPS_AN_INSERT = 5000  # few enough that no reader waits long


class Writer:
    def __init__(self, location: Location, go_ahead: Callable[[], object] = lambda: None) -> None:
        self.location = location
        self._experiments: dict[str, str] = {}
        with explained(location, "write to"):
            check_reachable(location)
            if location.file:
                prepare_sqlite(location, location.file, go_ahead)
            with creation_lock(location):
                self._client = connect(location)
        self._entities = load_mlflow().entities

    def experiment(self, name: str) -> str:
        if name not in self._experiments:
            with explained(self.location, "write to"), creation_lock(self.location):
                self._experiments[name] = self._find_or_create_experiment(name)
        return self._experiments[name]

    def deliver(self, parcel: Parcel) -> bool:
        """Send what is new in the parcel. Return whether the store now has all of it."""
        with explained(self.location, "write to"):
            result = parcel.result()  # first, so that no step can follow the ones that are sent
            try:
                run_id = parcel.run_id or self._open(parcel)
                self._send_steps(run_id, parcel)
                if result:
                    self._close(run_id, parcel, result)
            except Exception:
                if not (parcel.run_id and self._is_deleted(parcel.run_id)):
                    raise
                # Another sweep has finished the same run meanwhile, or the user has deleted it.
        return result is not None

    def mark_requested(self, run: Run, when: str) -> None:
        with explained(self.location, "write to"):
            try:
                self._client.set_tag(run.id, "requested", when)
            except Exception:
                if not self._is_deleted(run.id):  # as when another sweep has replaced it
                    raise

    def deliver_abandoned(self) -> Iterator[str]:
        """Deliver what earlier sweeps left in the outbox. Yield why for each that stays there."""
        for parcel in abandoned(self.location.outbox):
            try:
                self.deliver(parcel)
                parcel.discard()
            except StoreError as error:  # one run that the store refuses must not block the rest
                yield f"an earlier run still waits in {parcel.folder}: {error}"

    def _find_or_create_experiment(self, name: str) -> str:
        found = self._client.get_experiment_by_name(name)
        if found is None:
            root = self.location.artifact_root
            try:
                return str(self._client.create_experiment(name, str(root / name) if root else None))
            except Exception:  # a sweep on another machine may have been quicker
                if (found := self._client.get_experiment_by_name(name)) is None:
                    raise
        if found.lifecycle_stage != "active":
            raise StoreError(
                f"the experiment {name} is in MLflow's bin. Restore it with `mlflow experiments "
                f"restore -x {found.experiment_id}`, or remove it for good with `mlflow gc`."
            )
        return str(found.experiment_id)

    def _open(self, parcel: Parcel) -> str:
        spec, attempt = parcel.label.spec, parcel.folder.name
        experiment = self.experiment(spec.scenario)
        earlier: Sequence[Any] = []
        if parcel.may_be_stored:
            anywhere = self._entities.ViewType.ALL
            earlier = self._client.search_runs(
                [experiment], f"tags.attempt = '{attempt}'", anywhere
            )
        parcel.may_be_stored = True
        run = (
            earlier[0]
            if earlier
            else self._client.create_run(
                experiment,
                parcel.label.started,
                keys.starting_tags(parcel.label, attempt),
                run_name=f"{spec.variant}-{spec.seed}",
            )
        )
        run_id = str(run.info.run_id)
        if run.info.lifecycle_stage == "active":
            params = [self._entities.Param(*item) for item in keys.params(spec).items()]
            self._client.log_batch(run_id, params=params, synchronous=True)
        parcel.run_id, parcel.steps_sent = run_id, as_run(run).steps
        return run_id

    def _send_steps(self, run_id: str, parcel: Parcel) -> None:
        file = self.location.file
        most = _STEPS_AN_INSERT if file else _STEPS_A_BATCH
        while rows := read_rows(parcel.folder, parcel.steps_sent, most):
            inserted = 0
            if file:  # the last step still goes through MLflow, which keeps the latest values
                inserted = len(rows) - 1
                insert_steps(file, run_id, rows[:inserted], parcel.steps_sent)
            log_steps(self._client, run_id, rows[inserted:], parcel.steps_sent + inserted)
            parcel.steps_sent += len(rows)
            if len(rows) < most:
                break

    def _close(self, run_id: str, parcel: Parcel, result: RunResult) -> None:
        self._send_artifacts(run_id, parcel.folder / artifacts.FOLDER)
        ended = parcel.ended_at()
        metrics = keys.closing_metrics(result).items()
        self._client.log_batch(
            run_id,
            metrics=[self._entities.Metric(key, value, ended, 0) for key, value in metrics],
            tags=[self._entities.RunTag(*item) for item in keys.closing_tags(result).items()],
            synchronous=True,
        )
        self._client.set_terminated(run_id, keys.STATUS.get(result.outcome, "FINISHED"), ended)
        self._retire_duplicates(parcel.label.spec)

    def _send_artifacts(self, run_id: str, folder: Path) -> None:
        recorded = self._client.get_run(run_id).info.artifact_uri
        if local := self.location.beside_database(recorded):
            shutil.copytree(folder, local, dirs_exist_ok=True)
        else:
            self._client.log_artifacts(run_id, str(folder))

    def _retire_duplicates(self, spec: RunSpec) -> None:
        """Soft-delete all but one run of the key. Sweeps that do this at once agree on which."""
        query = f"tags.settings = '{spec.settings}' and params.seed = '{spec.seed}'"
        found = map(as_run, self._client.search_runs([self.experiment(spec.scenario)], query))
        runs = [run for run in found if run.params.get("variant") == spec.variant]
        ended = [run for run in runs if run.outcome != RUNNING]
        if not ended:
            return
        keeper = max(ended, key=lambda run: run.precedence)
        for run in runs:
            is_overtaken = keeper.is_counted and (run.started, run.id) < (keeper.started, keeper.id)
            if run is not keeper and (run.outcome != RUNNING or is_overtaken):
                self._retire(run)

    def _retire(self, run: Run) -> None:
        try:
            if run.outcome == RUNNING:
                self._client.set_terminated(run.id, keys.STATUS["interrupted"])
            self._client.delete_run(run.id)
        except Exception:
            if not self._is_deleted(run.id):
                raise

    def _is_deleted(self, run_id: str) -> bool:
        return bool(self._client.get_run(run_id).info.lifecycle_stage != "active")
