"""Giving a script that sets no seed one that can be passed again."""

import multiprocessing
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
import torch

from ...instrument.patches import SEED_FROM_SYSTEM, SET_SEED, Patch, intercepted
from ..seeding import derive, seed_everything

_SEEDERS = [Patch(np.random, "seed"), Patch(np.random, "default_rng"), Patch(random, "seed")]


@dataclass
class Seeding:
    is_set_by_script: bool = False


@contextmanager
def repeatable(seed: int) -> Iterator[Seeding]:
    """Seed every generator, and derive from `seed` what would come from the operating system."""
    seed_everything(seed)
    draws, seeding = count(), Seeding()

    def fresh_bits(*_: object) -> int:
        # Forked workers must not all draw alike.
        return derive(seed, multiprocessing.current_process().name, next(draws))

    def seed_python(original: Callable[..., None], self: Any, a: Any = None, *rest: Any) -> None:
        original(self, fresh_bits() if a is None else a, *rest)

    def set_seed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (not args or args[0] is None):
            return original(fresh_bits())
        seeding.is_set_by_script = True
        return original(*args, **kwargs)

    def reseed_torch(_: object) -> int:
        return torch.random.manual_seed(fresh_bits()).initial_seed()

    with ExitStack() as stack:
        stack.enter_context(intercepted([Patch(np.random.bit_generator, "randbits")], fresh_bits))
        stack.enter_context(intercepted([Patch(random.Random, "seed")], seed_python))
        stack.enter_context(intercepted(SEED_FROM_SYSTEM, reseed_torch))
        stack.enter_context(intercepted(SET_SEED + _SEEDERS, set_seed))
        yield seeding
