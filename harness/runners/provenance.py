"""What a run ran on."""

import os
import platform

import torch


def runtime_provenance() -> dict[str, str]:
    on_gpu = torch.cuda.is_initialized()
    facts = {
        "version.python": platform.python_version(),
        "version.torch": str(torch.__version__),
        "device.name": torch.cuda.get_device_name() if on_gpu else platform.machine(),
        "device.visible": os.environ.get("CUDA_VISIBLE_DEVICES", ""),
        "threads": str(torch.get_num_threads()),
    }
    return {key: value for key, value in facts.items() if value}
