"""Handing a plan to whichever launcher the configuration names.

Hydra's own Slurm and Ray launchers give every job the whole sweep, and raise at the first job that
fails, with the rest still running. So of those two only the configuration is used.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig

from ...core.errors import UsageError, describe
from ...core.runs import RunResult, RunSpec
from ..planning.plan import Options
from .devices import Slot
from .launcher import RemoteRun, SweepTask
from .placement import is_cluster, slots_for

Ended = Iterator[tuple[RunSpec, RunResult]]
Launcher = Callable[[Sequence[RemoteRun], DictConfig], Ended]


def launch(task: SweepTask, options: Options) -> list[RunResult]:
    """Make the task's runs, and return their results in order."""
    by_needs = defaultdict(list)
    for spec in task.specs:
        by_needs[spec.device, spec.effective.gpus].append(spec)
    results: dict[object, RunResult] = {}
    for specs in by_needs.values():
        part = replace(task, specs=specs)
        if options.hydra_launcher is None:
            made = part.run(slots_for(specs, options))
            results |= {spec.key: result for spec, result in zip(specs, made, strict=True)}
            continue
        for spec, result in _as_jobs(part, options, options.hydra_launcher):
            results[spec.key] = result
            if task.listener:
                task.listener.ended(spec, result)
    return [results[spec.key] for spec in task.specs]


def _as_jobs(task: SweepTask, options: Options, config: DictConfig) -> Ended:
    specs = task.specs
    if is_cluster(config):
        slots = [Slot(() if specs[0].device == "cpu" else None)] * (options.workers or len(specs))
    else:  # such launchers start all that they are given at once, and assign no GPUs
        slots = slots_for(specs, options)
    for first in range(0, len(specs), len(slots)):
        batch = specs[first : first + len(slots)]
        runs = [RemoteRun(task.portable(s), slot) for s, slot in zip(batch, slots, strict=False)]
        left = {spec.key: spec for spec in batch}
        try:
            for spec, result in _launcher_for(config)(runs, config):
                yield left.pop(spec.key), result
        except UsageError:
            raise
        except Exception as error:
            failed = RunResult("error", reason=f"the launcher failed: {describe(error)}")
            yield from ((spec, failed) for spec in left.values())


def _launcher_for(config: DictConfig) -> Launcher:
    kind = str(config.hydra.launcher._target_).removeprefix("hydra_plugins.")
    if kind.startswith("hydra_submitit_launcher."):
        from .slurm_jobs import submit

        return submit
    if kind.endswith(".RayLauncher"):
        from .ray_tasks import submit

        return submit
    return _through_hydra


def _through_hydra(runs: Sequence[RemoteRun], config: DictConfig) -> Ended:
    context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
    launcher = Plugins.instance().instantiate_launcher(context, partial(_numbered, runs), config)
    # These only label a job. It finds its run by its number.
    labels = [(f"scenario={run.spec.scenario}", f"seed={run.spec.seed}") for run in runs]
    for run, job in zip(runs, launcher.launch(labels, 0), strict=True):
        yield run.spec, job.return_value


def _numbered(runs: Sequence[RemoteRun], _: DictConfig) -> RunResult:
    return runs[int(HydraConfig.get().job.num)]()
