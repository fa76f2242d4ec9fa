"""Tracing inside DataLoader workers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.utils.data import get_worker_info

from ..instrument import internals
from ..instrument.patches import intercepted
from ..tracing.lineage import Lineage
from ..tracing.ops import floats_in
from ..tracing.tracer import Tracer

_tracers: WeakValueDictionary[int, Tracer] = WeakValueDictionary()


@contextmanager
def following_workers(tracer: Tracer) -> Iterator[None]:
    """Have forked workers trace each batch, and send its marks along with it.

    They trace every batch, since they work ahead of the step.
    """

    def fetch(original: Callable[..., Any], *args: Any) -> Any:
        if get_worker_info() is None:
            return original(*args)
        tracer.start()
        batch = original(*args)
        with tracer.muted():
            marked = [(t, marks) for t in _tensors(batch) if (marks := tracer.marks.of(t))]
        tracer.stop()
        return _Marked(id(tracer), batch, marked) if marked else batch

    _tracers[id(tracer)] = tracer
    with ExitStack() as stack:
        for fetcher in internals.FETCHERS:
            stack.enter_context(intercepted(fetcher, "fetch", fetch))
        yield


@dataclass(frozen=True)
class _Marked:
    """A batch in transit. Unpickling it marks its tensors, and gives the bare batch."""

    tracer_id: int
    batch: Any
    marked: list[tuple[Tensor, Lineage]]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.tracer_id, self.batch, self.marked)


def _arrive(tracer_id: int, batch: Any, marked: list[tuple[Tensor, Lineage]]) -> Any:
    if tracer := _tracers.get(tracer_id):
        for tensor, lineage in marked:
            tracer.marks.write(tensor, lineage)
    return batch


def _tensors(batch: Any) -> list[Tensor]:
    return list(floats_in(internals.tree_leaves(batch)))
