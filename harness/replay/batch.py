"""The data of a recorded step: the tensors that enter its graph from outside."""

from collections.abc import Callable
from pathlib import Path

from torch import Tensor, nn

from ..instrument import internals
from ..instrument.entries import Entry, Slot
from ..instrument.norms import is_plain
from ..instrument.registry import Named, unique
from ..tracing.calls import torch_name
from ..tracing.sites import Caller


class Batch:
    """It names each after its first use, as in `input 1 of cross_entropy at train.py:31`."""

    def __init__(self) -> None:
        self.tensors: Named = {}
        self._seen: set[Slot] = set()

    def add(self, entry: Entry, value_of: Callable[[Slot], Tensor]) -> None:
        has_graph = entry.nodes or any(slot and slot.has_graph for slot in entry.results)
        for position, slot in enumerate(entry.inputs if has_graph or entry.raised else ()):
            if slot.has_graph or slot in self._seen:
                continue
            self._seen.add(slot)
            with internals.unobserved():
                if is_plain(tensor := value_of(slot)) and not isinstance(tensor, nn.Parameter):
                    name = unique(f"input {position} of {_describe(entry)}", set(self.tensors))
                    self.tensors[name] = tensor.detach().to("cpu", copy=True)


def _describe(entry: Entry) -> str:
    name = torch_name(getattr(entry.func, "__name__", "call"))
    if isinstance(entry.callee, nn.Module):
        name = type(entry.callee).__name__
    frame = Caller.of(entry.stack[-1:]).frame
    return name + (f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else "")
