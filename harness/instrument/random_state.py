"""The state of the global random generators."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class PythonRandomState(NamedTuple):
    """Python's and NumPy's generators. Reading them takes 30 times as long as reading torch's."""

    python: tuple[Any, ...]
    numpy: tuple[Any, ...]

    @staticmethod
    def save() -> "PythonRandomState":
        kind, key, *rest = np.random.get_state()  # noqa: NPY002 (users' code draws from it)
        return PythonRandomState(random.getstate(), (kind, np.asarray(key).tolist(), *rest))

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)  # noqa: NPY002


class RandomState(NamedTuple):
    cpu: Tensor
    gpus: tuple[Tensor, ...] = ()
    python: PythonRandomState | None = None

    @staticmethod
    def save(with_python: bool = False) -> "RandomState":
        return RandomState(
            torch.default_generator.get_state(),
            tuple([generator.get_state() for generator in _gpu_generators()]),
            PythonRandomState.save() if with_python else None,
        )

    def has_moved_on(self) -> bool:
        """Whether torch has drawn a random number since."""
        now = RandomState.save()
        return not all(map(torch.equal, (self.cpu, *self.gpus), (now.cpu, *now.gpus)))

    def restore(self) -> None:
        torch.default_generator.set_state(self.cpu)
        for generator, state in zip(_gpu_generators(), self.gpus, strict=False):
            generator.set_state(state)
        if self.python:
            self.python.restore()


def _gpu_generators() -> tuple[torch.Generator, ...]:
    return torch.cuda.default_generators if torch.cuda.is_initialized() else ()
