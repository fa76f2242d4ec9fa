"""Handing a plan to whichever launcher the configuration names."""

from dataclasses import replace

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.core.utils import JobReturn, JobStatus
from hydra.types import HydraContext

from ...core.errors import describe
from ...core.runs import RunResult
from ..planning.plan import Options
from .devices import usable_cores
from .launcher import PoolLauncher, SweepTask
from .placement import is_cluster


def launch(task: SweepTask, options: Options) -> list[RunResult]:
    """Make the task's runs, and return their results in order."""
    config = options.hydra_launcher
    if config is None:
        return PoolLauncher(options.runs_per_gpu, options.workers).launch(task)

    specs = task.specs
    # These only label a job. It finds its spec by its number.
    overrides = [(f"scenario={spec.scenario}", f"seed={spec.seed}") for spec in specs]
    context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
    # Such launchers write their task to disk, where credentials must not go.
    has_credentials = task.location and task.location.has_credentials
    portable = replace(task, listener=None, location=None if has_credentials else task.location)
    launcher = Plugins.instance().instantiate_launcher(context, portable, config)
    # submitit's local mode starts all that it is given at once.
    size = options.workers or (len(specs) if is_cluster(config) else usable_cores())
    results: list[RunResult] = []
    for first in range(0, len(specs), size):
        batch = overrides[first : first + size]
        try:
            ended = [_result(job) for job in launcher.launch(batch, first)]
        except Exception as error:
            reason = f"the launcher failed: {describe(error)}"
            ended = [RunResult("error", reason=reason)] * len(batch)
        for spec, result in zip(specs[first:], ended, strict=False):
            if task.listener:
                task.listener.ended(spec, result)
        results += ended
    return results


def _result(job: JobReturn) -> RunResult:
    if job.status is JobStatus.COMPLETED:
        result: RunResult = job.return_value
        return result
    return RunResult("error", reason=describe(job._return_value))
