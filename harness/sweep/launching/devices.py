"""Which device each worker gets."""

import ctypes
import os
from dataclasses import dataclass

from ...core.errors import UsageError


@dataclass(frozen=True)
class Slot:
    """Room for one run at a time."""

    gpu: str | None = None  # as CUDA_VISIBLE_DEVICES names it


def choose_device(asked: str, gpu_count: int) -> str:
    if asked == "cuda" and gpu_count == 0:
        raise UsageError(
            "device=cuda, but torch sees no GPU. Check CUDA_VISIBLE_DEVICES and the driver, or "
            "use device=cpu."
        )
    return "cuda" if asked != "cpu" and gpu_count else "cpu"


def has_gpu_driver() -> bool:
    """Whether torch could see a GPU at all. Asking torch itself means waiting for its import."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return os.path.exists("/dev/kfd")  # AMD's, which torch also calls cuda
    return True


def gpu_names(count: int) -> list[str]:
    """The `count` GPUs that torch sees, in terms that a child process understands."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in visible.split(",")] if visible else map(str, range(count))
    return list(names)[:count]


def gpu_slots(gpus: list[str], workers: int | None, runs_per_gpu: int) -> list[Slot]:
    return [Slot(gpus[index % len(gpus)]) for index in range(workers or len(gpus) * runs_per_gpu)]


def cpu_slots(workers: int | None, threads: int) -> list[Slot]:
    return [Slot()] * (workers or max(1, usable_cores() // threads))


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    from joblib import cpu_count

    return int(cpu_count())
