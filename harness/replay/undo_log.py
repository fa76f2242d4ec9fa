"""Taking long-lived tensors back to what they were at the start of a tape."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from ..instrument import internals
from ..instrument.effects import Effect
from ..instrument.entries import Entry, Write
from ..instrument.slicing import are_bad
from .rollback import Rollback


class UndoLog:
    """Undoes the entries' writes at once. `cleanup` and `rollback` bring back the present."""

    def __init__(self, entries: Sequence[Entry], rollback: Rollback, cleanup: ExitStack) -> None:
        self._rollback = rollback
        self._written: dict[Write, Tensor] = {}
        self.spoiling: set[Entry] = set()  # those that wrote bad values
        with internals.unobserved():
            for entry in reversed(entries):
                for write in reversed(entry.writes):
                    if write.target is not None:
                        self._undo(entry, write, write.target, cleanup)

    def redo(self, entry: Entry) -> None:
        """Have the effect of an entry on long-lived tensors, without running it."""
        with internals.unobserved():
            for write in entry.writes:
                if write in self._written:
                    self._put(entry, write, self._written[write])

    def written_by(self, write: Write) -> Tensor | None:
        return self._written.get(write)

    def _undo(self, entry: Entry, write: Write, target: Tensor, cleanup: ExitStack) -> None:
        if any(are_bad([write.values()])):
            self.spoiling.add(entry)
        if write.before is None:
            return
        if entry.traits.effect is Effect.REBINDS:
            cleanup.callback(setattr, target, "data", target.data)
            self._written[write] = target.data
        else:
            self._written[write] = write.values().clone()
        self._put(entry, write, write.before)

    def _put(self, entry: Entry, write: Write, values: Tensor) -> None:
        assert write.target is not None
        if entry.traits.effect is Effect.REBINDS:
            write.target.data = values
            return
        self._rollback.save(write.target)
        with torch.inference_mode():  # the one mode in which any tensor may be written
            write.target[write.index] = values
