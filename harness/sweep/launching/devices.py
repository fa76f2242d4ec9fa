"""Which device each worker gets."""

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass

from ...core.errors import UsageError

_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Gpu:
    id: str  # in terms that a child process understands
    model: str


@dataclass(frozen=True)
class Slot:
    """Room for one run at a time."""

    gpus: tuple[str, ...] | None = None  # None for those that this process was given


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


def probe_gpus() -> list[Gpu]:
    """This starts CUDA, so it needs a process of its own."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    visible = (torch.version.hip and os.environ.get(_HIP)) or os.environ.get(_CUDA)
    ids = [name.strip() for name in visible.split(",")] if visible else [*map(str, range(count))]
    return [Gpu(ids[index], torch.cuda.get_device_name(index)) for index in range(count)]


def show_only(gpus: Sequence[str]) -> None:
    """To this process, if it has not started CUDA, and to those that it starts."""
    os.environ[_CUDA] = ",".join(gpus)
    if _HIP in os.environ or not gpus:  # ROCm puts it first, and takes an empty one for unset
        os.environ[_HIP] = ",".join(gpus) or "-1"


def given_gpus() -> str:
    return os.environ.get(_CUDA) or os.environ.get(_HIP, "")


def gpu_slots(gpus: Sequence[Gpu], each: int, workers: int | None, runs_per_gpu: int) -> list[Slot]:
    """Slots of `each` GPUs. Two have the same GPUs, or none in common."""
    ids = [gpu.id for gpu in gpus]
    slots = [Slot(tuple(ids[end - each : end])) for end in range(each, len(ids) + 1, each)]
    return [slots[index % len(slots)] for index in range(workers or len(slots) * runs_per_gpu)]


def cpu_slots(workers: int | None, threads: int) -> list[Slot]:
    # An optimizer's step asks whether a CUDA graph is being captured, which takes a context.
    return [Slot(gpus=())] * (workers or max(1, usable_cores() // threads))


def usable_cores() -> int:
    """The cores that this process may use, within its affinity and its container's quota."""
    from joblib import cpu_count

    return int(cpu_count())
