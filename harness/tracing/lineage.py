"""Which births each tensor's non-finite values descend from."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..core.diagnosis import Phase
from ..instrument.norms import pieces, whole_storage
from .births import RANK, Birth
from .sites import Site

_MOST_BIRTHS = 12
_TRAIL_ENDS = 4  # a long trail keeps this many hops at either end


class Hop(NamedTuple):
    site: Site
    phase: Phase


@dataclass(frozen=True)
class Trail:
    """The way that a birth's values have come."""

    birth: Birth
    hops: tuple[Hop, ...] = ()
    omitted: int = 0
    bad_input: str | None = None  # where the values first met the model, if they are data

    def through(self, hop: Hop) -> "Trail":
        last = self.hops[-1] if self.hops else Hop(self.birth.moment.site, self.birth.moment.phase)
        if hop == last:
            return self
        hops, omitted = (*self.hops, hop), self.omitted
        if len(hops) > 2 * _TRAIL_ENDS:
            hops, omitted = hops[:_TRAIL_ENDS] + hops[-_TRAIL_ENDS:], omitted + 1
        return Trail(self.birth, hops, omitted, self.bad_input)

    def describe(self) -> tuple[str, ...]:
        lines = [
            f"{'derivative of ' * (hop.phase == 'backward')}{hop.site}"
            + (f" ({hop.site.module})" if hop.site.module else "")
            for hop in self.hops
        ]
        if self.omitted:
            lines.insert(_TRAIL_ENDS, f"... {self.omitted} more ...")
        return tuple(lines)


Lineage = tuple[Trail, ...]


def merged(trails: Iterable[Trail]) -> Lineage:
    """One trail a birth, by rank and then by age."""
    distinct: dict[Any, Trail] = {}
    for trail in sorted(trails, key=lambda t: (RANK[t.birth.cause], t.birth.moment.order)):
        distinct.setdefault(trail.birth.key, trail)
    return tuple(distinct.values())[:_MOST_BIRTHS]


class Marks:
    """Lineages by storage, so that views share one. A mark is freed with its storage."""

    def __init__(self) -> None:
        self._by_storage = WeakIdKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._by_storage)

    def of(self, tensor: Tensor) -> Lineage:
        marked = self._by_storage.get(tensor.untyped_storage())
        return marked[0] if marked else ()

    def __iter__(self) -> Iterator[tuple[Tensor, Lineage]]:
        for storage, (lineage, dtype) in list(self._by_storage.items()):
            yield whole_storage(storage, dtype), lineage

    def write(self, tensor: Tensor, lineage: Lineage) -> None:
        """Mark a result. Writing to part of a storage leaves the rest's lineage standing."""
        storage = tensor.untyped_storage()
        if tensor.nbytes < storage.nbytes():
            lineage = merged((*lineage, *self.of(tensor)))
        self._by_storage[storage] = lineage, tensor.dtype

    def clear(self, tensor: Tensor) -> None:
        self._by_storage.pop(tensor.untyped_storage(), None)


class LastingMarks:
    """Marks that are kept while no tracer runs, and so while anything may write to their memory."""

    def __init__(self) -> None:
        self._by_storage = WeakIdKeyDictionary()

    def of(self, tensor: Tensor) -> Lineage:
        kept = self._by_storage.get(tensor.untyped_storage())
        return kept[0] if kept else ()

    def keep(self, tensor: Tensor, lineage: Lineage) -> None:
        storage = tensor.untyped_storage()
        if lineage:
            self._by_storage[storage] = (
                lineage,
                tensor.dtype,
                _count_bad(whole_storage(storage, tensor.dtype)),
            )
        else:
            self._by_storage.pop(storage, None)

    def still_true(self) -> Marks:
        """Without those whose memory has since got bad values that they do not account for."""
        marks = Marks()
        for storage, (lineage, dtype, then) in list(self._by_storage.items()):
            now = _count_bad(values := whole_storage(storage, dtype))
            if now[0] <= then[0] and now[1] <= then[1]:
                marks.write(values, lineage)
        return marks


def _count_bad(values: Tensor) -> tuple[int, int]:
    parts = pieces(values)
    return sum(int(p.isnan().sum()) for p in parts), sum(int(p.isinf().sum()) for p in parts)
