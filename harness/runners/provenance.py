"""What a run ran on."""

import os
import platform

import torch


def runtime_provenance() -> dict[str, str]:
    gpu = _gpu_in_use()
    facts = {
        "version.python": platform.python_version(),
        "version.torch": str(torch.__version__),
        "device.name": gpu or platform.machine(),
        "device.gpu": gpu,
        "device.visible": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        "threads": str(torch.get_num_threads()),
    }
    return {key: value for key, value in facts.items() if value}


def _gpu_in_use() -> str:
    """Its model. To have started CUDA is no sign of use, since any optimizer does that."""
    indices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    return next(
        (torch.cuda.get_device_name(i) for i in indices if torch.cuda.max_memory_reserved(i)), ""
    )
