"""What advice needs of the run so far: its start, its last updates and its learning rates."""

import weakref
from collections import deque
from typing import NamedTuple

from torch.optim import Optimizer

from ..core.journal import Step

_RECENT_UPDATES = 3


class Update(NamedTuple):
    number: int  # from 1, as logs count
    steps: range
    loss: float  # summed over those steps


class History:
    def __init__(self) -> None:
        self.first: Step | None = None
        self.updates: deque[Update] = deque(maxlen=_RECENT_UPDATES)
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._start = self._end = 0  # of the steps since the last update
        self._loss = 0.0

    def forget_steps(self) -> None:
        self.first, self._start, self._end, self._loss = None, 0, 0, 0.0
        self.updates.clear()

    def add_step(self, step: Step) -> None:
        self.first = self.first or step
        self._end, self._loss = step.step + 1, self._loss + step.loss

    def add_optimizer(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)

    def add_update(self, optimizer: Optimizer) -> None:
        """Those of several optimizers after the same step count as one."""
        if optimizer not in self._optimizers:
            self.add_optimizer(optimizer)
        if self._end > self._start:
            number = self.updates[-1].number + 1 if self.updates else 1
            self.updates.append(Update(number, range(self._start, self._end), self._loss))
            self._start, self._loss = self._end, 0.0

    def rates(self) -> list[float]:
        """The present ones, of every group."""
        groups = [group for optimizer in self._optimizers for group in optimizer.param_groups]
        return [float(group["lr"]) for group in groups if group.get("lr") is not None]
