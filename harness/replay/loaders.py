"""Following bad values out of DataLoader workers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import get_worker_info

from ..instrument import internals, patches
from ..instrument.norms import can_be_bad
from ..instrument.objects import tensors_in
from ..tracing.lineage import Lineage

Fetch = Callable[[], Any]
Marked = list[tuple[Tensor, Lineage]]

_receivers: dict[int, Callable[[Tensor, Lineage], None]] = {}


@contextmanager
def following_workers(
    fetch_marked: Callable[[Fetch], tuple[Any, Marked]], receive: Callable[[Tensor, Lineage], None]
) -> Iterator[None]:
    """Have forked workers fetch through `fetch_marked`, and hand its marks to `receive` here."""

    def fetch(original: Callable[..., Any], *args: Any) -> Any:
        if get_worker_info() is None:
            return original(*args)
        batch, marked = fetch_marked(lambda: original(*args))
        return _InTransit(id(receive), batch, marked) if marked else batch

    _receivers[id(receive)] = receive
    try:
        with patches.intercepted(patches.FETCH_BATCH, fetch):
            yield
    finally:
        del _receivers[id(receive)]


def marks_in(batch: Any, lineage_of: Callable[[Tensor], Lineage]) -> Marked:
    with internals.unobserved():
        return [(t, marks) for t in tensors_in(batch) if can_be_bad(t) and (marks := lineage_of(t))]


@dataclass(frozen=True)
class _InTransit:
    """Unpickling it hands over the marks, and gives the bare batch."""

    receiver: int
    batch: Any
    marked: Marked

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self.receiver, self.batch, self.marked)


def _arrive(receiver: int, batch: Any, marked: Marked) -> Any:
    if receive := _receivers.get(receiver):
        with internals.unobserved():
            for tensor, lineage in marked:
                receive(tensor, lineage)
    return batch
