"""The seam with Hydra's launchers: the task that they run, and the default launcher."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from ...core.runs import Limits, RunResult, RunSpec
from ...store.location import Location
from ...store.uploader import Uploader
from ...store.writer import Writer
from . import devices
from .devices import Slot
from .job import Baseline, Job
from .preflight import count_gpus
from .supervisor import Listener, Supervisor
from .workers import call_in_subprocess


@dataclass(frozen=True)
class SweepTask:
    """Hydra's task function. Job number n is run n of `specs`."""

    specs: Sequence[RunSpec]
    tags: dict[tuple[str, str], dict[str, str]]  # by pool
    baselines: dict[tuple[str, str], Baseline]
    limits: Limits
    imports_ahead: bool
    location: Location | None  # None has each job read MLFLOW_TRACKING_URI for itself
    listener: Listener | None = field(default=None, repr=False)

    def __call__(self, config: DictConfig) -> RunResult:
        """Make one run, wherever a cluster launcher has put this job and whichever GPU it gave."""
        spec = self.specs[int(HydraConfig.get().job.num)]
        return self.run([spec], [Slot()])[0]

    def run(self, specs: Sequence[RunSpec], slots: Sequence[Slot]) -> list[RunResult]:
        location = self.location or Location.current()

        def job_for(spec: RunSpec, folder: Path) -> Job:
            baseline = self.baselines[spec.pool]
            return Job(spec, folder, location.workspace, baseline, self.limits, self.imports_ahead)

        with Uploader(Writer(location)) as uploader:
            supervisor = Supervisor(uploader, lambda s: self.tags[s.pool], job_for, self.listener)
            return supervisor.run(specs, slots)


@dataclass(frozen=True)
class PoolLauncher:
    """Spreads runs over this machine's GPUs or cores. It is Hydra's default launcher here."""

    runs_per_gpu: int
    workers: int | None = None

    def launch(self, task: SweepTask) -> list[RunResult]:
        results = []
        for device, group in groupby(task.specs, key=lambda spec: spec.device):
            batch = list(group)
            results += task.run(batch, self._slots(device, batch))
        return results

    def _slots(self, device: str, specs: Sequence[RunSpec]) -> list[Slot]:
        if device == "cuda":
            gpus = devices.gpu_names(call_in_subprocess(count_gpus))
            return devices.gpu_slots(gpus, self.workers, self.runs_per_gpu)
        return devices.cpu_slots(self.workers, max(spec.effective.threads for spec in specs))
