"""Where a sweep's runs will go: to a cluster or not, and to which type of device."""

from functools import cache

from omegaconf import DictConfig, OmegaConf

from .devices import choose_device, has_gpu_driver
from .preflight import count_gpus
from .workers import call_in_subprocess

_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "gres", "ray.remote.num_gpus")


def is_cluster(config: DictConfig) -> bool:
    target = str(config.hydra.launcher._target_)
    return "Slurm" in target or "Ray" in target


def device_for(config: DictConfig) -> str:
    if config.device == "cpu":
        return "cpu"
    if is_cluster(config):  # the GPUs are elsewhere
        return "cuda" if config.device == "cuda" or _asks_for_gpus(config) else "cpu"
    return choose_device(config.device, _gpu_count())


def _asks_for_gpus(config: DictConfig) -> bool:
    return any(OmegaConf.select(config.hydra.launcher, key, default=None) for key in _GPU_KEYS)


@cache
def _gpu_count() -> int:
    return call_in_subprocess(count_gpus) if has_gpu_driver() else 0
