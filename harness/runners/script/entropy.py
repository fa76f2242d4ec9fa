"""Making a script repeat, though it sets no seed or takes one from the clock."""

import multiprocessing
import operator
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import count
from typing import Any

import numpy as np
import torch

from ...instrument.patches import intercepted
from ..seeding import derive, seed_everything

_SEEDERS = [
    (torch, "manual_seed"),
    (np.random, "seed"),
    (np.random, "default_rng"),
    (random, "seed"),
]
_MOST_SEEDS = 100


@contextmanager
def repeatable(seed: int, earlier_seeds: Sequence[int | None]) -> Iterator[list[int | None]]:
    """Seed every generator, and derive from `seed` what would come from the operating system.

    Yields the seeds that the script itself sets. `earlier_seeds`, from a first run, replace them.
    """
    seed_everything(seed)
    draws = count()
    own_seeds: list[int | None] = []

    def fresh_bits(*_: object) -> int:
        # Forked workers must not all draw alike.
        return derive(seed, multiprocessing.current_process().name, next(draws))

    def seed_python(original: Callable[..., None], self: Any, a: Any = None, *rest: Any) -> None:
        original(self, fresh_bits() if a is None else a, *rest)

    def set_seed(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not kwargs and (not args or args[0] is None):
            return original(fresh_bits())
        if args and len(own_seeds) < _MOST_SEEDS and multiprocessing.parent_process() is None:
            position = len(own_seeds)
            is_number = isinstance(args[0], int | float | np.integer)
            own_seeds.append(_plain(args[0]) if is_number else None)
            if is_number and position < len(earlier_seeds) and earlier_seeds[position] is not None:
                args = (earlier_seeds[position], *args[1:])
        return original(*args, **kwargs)

    def reseed_torch(_: object) -> int:
        return torch.random.manual_seed(fresh_bits()).initial_seed()

    with ExitStack() as stack:
        stack.enter_context(intercepted(np.random.bit_generator, "randbits", fresh_bits))
        stack.enter_context(intercepted(random.Random, "seed", seed_python))
        stack.enter_context(intercepted(torch, "seed", reseed_torch))
        for owner, name in _SEEDERS:
            stack.enter_context(intercepted(owner, name, set_seed))
        yield own_seeds


def _plain(number: Any) -> Any:
    return number if isinstance(number, float) else operator.index(number)
