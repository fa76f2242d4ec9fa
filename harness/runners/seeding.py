"""Seeds."""

import hashlib
import random

import numpy as np
import torch


def derive(*parts: object) -> int:
    """A seed for one purpose, unrelated to the seed for any other."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


def seed_everything(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)  # noqa: NPY002 (users' code draws from the legacy generator)
    torch.manual_seed(seed)
