"""Handing a plan to whichever launcher the configuration names."""

from collections.abc import Sequence
from dataclasses import replace

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext
from omegaconf import DictConfig

from ...core.errors import describe
from ...core.runs import RunResult
from ..planning.plan import Job
from .devices import usable_cores
from .launcher import PoolLauncher, SweepTask
from .placement import is_cluster


def launch(config: DictConfig, jobs: Sequence[Job], task: SweepTask) -> list[RunResult]:
    """Run `jobs`, which are `task.specs`. Needs `hydra_session`."""
    overrides = [job.overrides for job in jobs]
    context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
    if str(config.hydra.launcher._target_).endswith(PoolLauncher.__name__):
        launcher: Launcher = PoolLauncher(config.hydra.launcher.runs_per_gpu)
        launcher.setup(hydra_context=context, task_function=task, config=config)
        return [job.return_value for job in launcher.launch(overrides, 0)]

    # Such launchers write their task to disk, where credentials must not go.
    has_credentials = task.location and task.location.has_credentials
    portable = replace(task, listener=None, location=None if has_credentials else task.location)
    launcher = Plugins.instance().instantiate_launcher(context, portable, config)
    # submitit's local mode starts all that it is given at once.
    size = config.workers or (len(jobs) if is_cluster(config) else usable_cores())
    results: list[RunResult] = []
    for first in range(0, len(jobs), size):
        batch = overrides[first : first + size]
        try:
            ended = [_result(job) for job in launcher.launch(batch, first)]
        except Exception as error:
            reason = f"the launcher failed: {describe(error)}"
            ended = [RunResult("error", reason=reason)] * len(batch)
        for job, result in zip(jobs[first:], ended, strict=False):
            if task.listener:
                task.listener.ended(job.spec, result)
        results += ended
    return results


def _result(job: JobReturn) -> RunResult:
    if job.status is JobStatus.COMPLETED:
        result: RunResult = job.return_value
        return result
    return RunResult("error", reason=describe(job._return_value))
