"""Tracing the bad values that outlive their step, before the tape forgets how they were made."""

from collections import Counter
from contextlib import suppress

import torch
from torch import Tensor

from ..instrument import internals
from ..instrument.entries import Entry
from ..instrument.registry import ModuleRegistry
from ..instrument.slicing import dependencies
from ..tracing.marks import LastingMarks
from ..tracing.tracer import Tracer
from .playback import Playback

# A line that leaves bad values behind again and again most likely means to, as a mask does.
# After so many times it is traced ever more rarely.
_ALWAYS_TRACED = 16


class Survivors:
    def __init__(self, registry: ModuleRegistry) -> None:
        self.marks = LastingMarks()
        self._registry = registry
        self._counts: Counter[object] = Counter()  # by the place of the call

    def trace(self, entries: list[Entry], makers: set[Entry], memory: set[int]) -> None:
        """`makers` have left bad values in `memory`, or in long-lived tensors."""
        places = {entry: entry.stack[-1][:2] if entry.stack else None for entry in makers}
        self._counts.update(set(places.values()))
        due = {entry for entry in makers if _is_due(self._counts[places[entry]])}
        for write in (write for entry in makers - due for write in entry.writes):
            if write.target is not None:
                self.marks.keep(write.target, ())
        if due:
            with suppress(Exception):  # nothing has failed, so this may cost only a later origin
                self._replay(entries, due, memory)

    def _replay(self, entries: list[Entry], makers: set[Entry], memory: set[int]) -> None:
        tracer = Tracer(self._registry)
        playback = Playback(entries, tracer)
        # The loop may be within a checkpointed block, which counts the tensors that are saved.
        own_saving = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
        with own_saving, playback.running(self.marks):
            with internals.unobserved():
                needed = dependencies(entries, makers, memory)
            with tracer.tracing():
                playback.play(needed)
        with internals.unobserved():
            for tensor in playback.confirmed:
                self.marks.adopt(tensor, tracer.marks)


def _is_due(count: int) -> bool:
    return count <= _ALWAYS_TRACED or count.bit_count() == 1
