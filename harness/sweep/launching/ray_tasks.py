"""Runs as tasks of Ray."""

from collections.abc import Iterator, Sequence
from typing import Any

import ray
from omegaconf import DictConfig, OmegaConf

from ...core.errors import describe
from ...core.runs import RunResult, RunSpec
from .launcher import RemoteRun


def submit(runs: Sequence[RemoteRun], config: DictConfig) -> Iterator[tuple[RunSpec, RunResult]]:
    """Yield each run as it ends."""
    keys: Any = OmegaConf.to_container(config.hydra.launcher.ray, resolve=True)
    if not ray.is_initialized():
        ray.init(**keys["init"])
    make = ray.remote(_make)
    left = {
        make.options(**resources(keys["remote"], run.spec)).remote(run): run.spec for run in runs
    }
    while left:
        (task,), _ = ray.wait(list(left))
        try:
            result = ray.get(task)
        except ray.exceptions.RayError as error:
            result = RunResult("error", reason=f"its task failed: {describe(error)}")
        yield left.pop(task), result


def resources(remote: dict[str, Any], spec: RunSpec) -> dict[str, Any]:
    """The launcher's keys, raised to what a run of several ranks needs."""
    config = spec.effective
    if config.gpus == 1:  # for which a fraction of a GPU may have been asked
        return remote
    needs = {"num_cpus": config.gpus * config.threads}
    needs |= {"num_gpus": config.gpus} if remote.get("num_gpus") else {}
    return remote | {key: max(remote.get(key) or 0, need) for key, need in needs.items()}


def _make(run: RemoteRun) -> RunResult:
    return run()
