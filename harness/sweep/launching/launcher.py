"""The seam with Hydra's launchers: the task that they run, and the default launcher."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

from ...core.errors import UsageError
from ...core.runs import RunResult, RunSpec
from ...store.location import Location
from ...store.uploader import Uploader
from ...store.writer import Writer
from . import devices
from .devices import Slot
from .preflight import count_gpus
from .supervisor import Listener, Supervisor
from .workers import call_in_subprocess


@dataclass(frozen=True)
class SweepTask:
    """Hydra's task function. Job number n is run n of `specs`."""

    specs: Sequence[RunSpec]
    provenance: dict[str, str]
    time_limit: float | None
    location: Location | None  # None has each job read MLFLOW_TRACKING_URI for itself
    listener: Listener | None = field(default=None, repr=False)

    def __call__(self, config: DictConfig) -> RunResult:
        """Make one run, wherever a cluster launcher has put this job and whichever GPU it gave."""
        spec = self.specs[int(HydraConfig.get().job.num)]
        return self.run([spec], [Slot()])[0]

    def run(self, specs: Sequence[RunSpec], slots: Sequence[Slot]) -> list[RunResult]:
        location = self.location or Location.current()
        with Uploader(Writer(location)) as uploader:
            supervisor = Supervisor(
                location.outbox, uploader, self.provenance, self.time_limit, self.listener
            )
            return supervisor.run(specs, slots)


class PoolLauncher(Launcher):
    """Runs a SweepTask's jobs in long-lived workers, spread over this machine's GPUs or cores."""

    def __init__(self, runs_per_gpu: int) -> None:
        if not isinstance(runs_per_gpu, int) or runs_per_gpu < 1:
            raise UsageError(f"runs_per_gpu must be at least 1, not {runs_per_gpu}.")
        self._runs_per_gpu = runs_per_gpu

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        self._task: SweepTask = task_function
        self._workers: int | None = config.workers

    def launch(
        self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int
    ) -> list[JobReturn]:
        specs = self._task.specs[initial_job_idx : initial_job_idx + len(job_overrides)]
        results = []
        for device, group in groupby(specs, key=lambda spec: spec.device):
            batch = list(group)
            results += self._task.run(batch, self._slots(device, batch))
        return [
            JobReturn(overrides=overrides, status=JobStatus.COMPLETED, _return_value=result)
            for overrides, result in zip(job_overrides, results, strict=True)
        ]

    def _slots(self, device: str, specs: Sequence[RunSpec]) -> list[Slot]:
        if device == "cuda":
            gpus = devices.gpu_names(call_in_subprocess(count_gpus))
            return devices.gpu_slots(gpus, self._workers, self._runs_per_gpu)
        return devices.cpu_slots(self._workers, max(spec.effective.threads for spec in specs))
