"""Seeds, and the state of the global generators."""

import hashlib
import random
from typing import Any

import numpy as np
import torch


def derive(*parts: object) -> int:
    """A seed for one purpose, unrelated to the seed for any other."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (users' code draws from the legacy generator)
    torch.manual_seed(seed)


def torch_state(device: torch.device) -> dict[str, Any]:
    """The part of the random state that is cheap enough to keep at every step."""
    state = {"cpu": torch.default_generator.get_state()}
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def python_state() -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()  # noqa: NPY002
    return {"python": random.getstate(), "numpy": (kind, np.asarray(key).tolist(), *rest)}


def restore(state: dict[str, Any], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if "cuda" in state and device.type == "cuda":
        torch.cuda.set_rng_state(state["cuda"], device)
    if "python" in state:
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])  # noqa: NPY002
