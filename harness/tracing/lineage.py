"""Trails: the births that a tensor's non-finite values descend from, and the way they came."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.diagnosis import Phase
from .births import RANK, Birth
from .elements import FIRST_TAG, Tags, highest
from .sites import Site

_MOST_BIRTHS = 12
_TRAIL_ENDS = 4  # a long trail keeps this many hops at either end


class Hop(NamedTuple):
    site: Site
    phase: Phase
    within: str | None = None  # the name of the state or the checkpoint entry that held the values

    def __str__(self) -> str:
        within = self.within or self.site.module
        derivative = "derivative of " * (self.phase == "backward")
        return f"{derivative}{self.site}" + (f" ({within})" if within else "")


@dataclass(frozen=True, eq=False)
class Trail:
    """The way that a birth's values have come to a tensor, and the elements that they are in."""

    birth: Birth
    tags: Tags = FIRST_TAG
    hops: tuple[Hop, ...] = ()
    omitted: int = 0
    bad_input: str | None = None  # where the values first met the model, if they are data

    def through(self, hop: Hop) -> "Trail":
        last = self.hops[-1] if self.hops else Hop(self.birth.moment.site, self.birth.moment.phase)
        if hop == last or hop.site.place is None or str(hop) == str(last):
            return self
        hops, omitted = (*self.hops, hop), self.omitted
        if len(hops) > 2 * _TRAIL_ENDS:
            hops, omitted = hops[:_TRAIL_ENDS] + hops[-_TRAIL_ENDS:], omitted + 1
        return replace(self, hops=hops, omitted=omitted)

    def coarse(self) -> "Trail":
        """As if it had reached every bad element."""
        return replace(self, tags=highest(self.tags))

    def describe(self) -> tuple[str, ...]:
        lines = [*map(str, self.hops)]
        if self.omitted:
            lines.insert(_TRAIL_ENDS, f"... {self.omitted} more ...")
        return tuple(lines)


Lineage = tuple[Trail, ...]


def merged(trails: Iterable[Trail]) -> Lineage:
    """One trail a birth, by rank and then by age. Their tags must be those of one tensor.

    A line's later births are kept only for the elements that they add.
    """
    by_key: dict[Any, list[Trail]] = {}
    for trail in sorted(trails, key=_precedence):
        kept = by_key.setdefault(trail.birth.key, [])
        if kept and kept[-1].birth is trail.birth:
            kept[-1] = replace(kept[-1], tags=_joined(kept[-1].tags, trail.tags))
        elif not any(_covers(other.tags, trail.tags) for other in kept):
            kept.append(trail)
    firsts = [kept[0] for kept in by_key.values()]
    others = [trail for kept in by_key.values() for trail in kept[1:]]
    return tuple(sorted([*firsts, *others][:_MOST_BIRTHS], key=_precedence))


def _precedence(trail: Trail) -> tuple[int, int, int]:
    return RANK[trail.birth.cause], trail.birth.moment.order, id(trail.birth)


def _joined(one: Tags, other: Tags) -> Tags:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.maximum(one, other)
    return max(highest(one), highest(other))


def _covers(one: Tags, other: Tags) -> bool:
    if isinstance(one, int) or isinstance(other, int):
        return isinstance(one, int)
    return not ((other > 0) & (one == 0)).any()
