"""Accounting for a non-finite result: what it inherited, and what the op itself made."""

import cmath
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..instrument import internals
from ..instrument.norms import has_nan, non_finite
from . import elements
from .births import RANK, Birth, Cause, Moment, describe_birth, looks_like_mask
from .elements import FIRST_TAG, MOST_TAGGED, Tags
from .forward_calls import ForwardCall
from .kernel_calls import KernelCall, lines_up, operands_of
from .lineage import Hop, Lineage, Trail, merged
from .numpy_origins import with_numpy_origin
from .ops import Op, Operands, floats_in, is_bad, is_readable
from .surroundings import Surroundings
from .values import rows_of


class _Arrival(NamedTuple):
    """A trail that comes to an op in one of its operands."""

    trail: Trail
    source: Tensor
    reach: Tensor  # the elements of the result that the operand's bad values can affect


@dataclass
class Accounting:
    """For one result of one op. `call` has the operands as they were before it ran."""

    result: Tensor
    op: Op
    call: KernelCall
    moment: Moment
    around: Surroundings

    def lineage(self) -> tuple[Lineage, list[Birth]]:
        """The lineage of the result, and the births in it that are new."""
        if self.op.leaves_uninitialised:
            trail = self._born(Cause.UNINITIALISED, self._bad)
            return (trail,), [trail.birth]

        bad, nan = self._bad, self.result.isnan()
        arrivals: list[_Arrival] = []
        new: list[Trail] = []
        entered: list[Birth] = []
        from_bad, from_nan = [], []  # for each bad operand, the elements that it can explain
        for name, value in self._operands:
            if not self._is_bad_operand(value):
                continue
            source = torch.as_tensor(value, device=self.result.device)
            reach, nan_reach = self._reach(name, source)
            if not (_overlap(nan_reach, nan) or _overlap(reach & ~nan_reach, bad)):
                continue
            from_bad.append(reach)
            from_nan.append(nan_reach)
            known = self.around.lineage_of(value)
            if not known and isinstance(value, Tensor):
                known = (self._entered(value),)
                entered.append(known[0].birth)
            if not known:
                trail = self._born(self._cause_of_constant(value), reach & bad)
                new.append(replace(trail, birth=with_numpy_origin(trail.birth, source)))
            arrivals += (_Arrival(self._met(t, source), source, reach) for t in known)

        nowhere = bad.new_zeros(())
        unexplained = ~reduce(torch.logical_or, from_bad, nowhere)
        if _overlap(unexplained, bad):
            new.append(self._born(Cause.COMPUTED, unexplained & bad))
        from_infinity = ~unexplained & ~reduce(torch.logical_or, from_nan, nowhere)
        if _overlap(from_infinity, nan):
            new.append(self._born(Cause.CONVERTED, from_infinity & nan))

        hop = Hop(self.moment.site, self.moment.phase, self._state_among(arrivals))
        inherited = [trail.through(hop) for trail in self._carried(arrivals, bool(new))]
        births = [trail.birth for trail in inherited if trail.birth in entered]
        return merged([*inherited, *new]), [*births, *(trail.birth for trail in new)]

    @cached_property
    def _bad(self) -> Tensor:
        return non_finite(self.result)

    @cached_property
    def _operands(self) -> Operands:
        return operands_of(self.op, self.call)

    @property
    def _is_aligned(self) -> bool:
        return self.op.is_pointwise or self.op.is_listwise

    def _lines_up(self, source: Tensor) -> bool:
        return self._is_aligned and lines_up(source.shape, self.result.shape)

    def _is_bad_operand(self, value: Any) -> bool:
        if isinstance(value, float | complex):
            return not cmath.isfinite(value)
        return _is_numeric(value) and is_bad(value) and id(value) not in self.around.workspaces

    def _reach(self, name: str, source: Tensor) -> tuple[Tensor, Tensor]:
        """The elements of the result that an operand's bad values, and its NaNs, can affect."""
        if not self._lines_up(source):
            anywhere, nan_anywhere = self._bad.new_tensor([True, has_nan(source)])
            return anywhere, nan_anywhere
        bad, nan = non_finite(source), source.isnan()
        given = dict(self._operands)
        if self.op.name == "where":
            chosen = given["condition"] if name == "self" else ~given["condition"]
        elif self.op.name == "masked_fill":
            chosen = given["mask"] if name == "value" else ~given["mask"]
        else:
            return bad, nan
        return bad & chosen, nan & chosen

    def _born(self, cause: Cause, where: Tensor) -> Trail:
        result, around = self.result, self.around
        positions, tags = _tagged(cause, where, result, self._bad)
        shown = [(name, value) for name, value in self._operands if self._is_shown(name, value)]
        birth = describe_birth(
            self.moment,
            cause,
            result,
            positions,
            shown,
            around.saved(),
            self._is_aligned,
            around.label_of,
        )
        if cause in (Cause.COMPUTED, Cause.CONVERTED):
            forward, calls = ForwardCall.running(), [(self.call, self._is_aligned)]
            if forward and forward.call:
                calls.insert(0, (forward.call, forward.is_pointwise))
            cut = (c.at_elements(result.shape, positions) if can else c for c, can in calls)
            birth = replace(birth, calls=tuple(copy for c in cut if (copy := c.copied())))
        return Trail(birth, tags)

    def _is_shown(self, name: str, value: Any) -> bool:
        """Whole numbers are, where they are operands and no settings or indices."""
        if self._is_aligned and name in ("self", "other", "exponent"):
            return type(value) in (int, float) or is_readable(value)
        is_kept = _is_numeric(value) and id(value) not in self.around.workspaces
        return is_kept or isinstance(value, float)

    def _entered(self, source: Tensor) -> Trail:
        """The trail of a bad operand that has none."""
        is_first_use = self.op.name != "from_numpy"
        trail = trail_from_outside(source, self.moment, self.around.label_of(source), is_first_use)
        return replace(trail, birth=with_numpy_origin(trail.birth, source))

    def _cause_of_constant(self, value: float) -> Cause:
        if cmath.isnan(value):
            return Cause.WRITTEN
        is_data = self.moment.phase == "data"
        if is_data and not looks_like_mask(internals.base_of(self.result)):
            return Cause.WRITTEN
        return Cause.MASK

    def _met(self, trail: Trail, source: Tensor) -> Trail:
        """Note the input in which bad data first reaches the forward pass."""
        birth, moment = trail.birth, self.moment
        is_data = birth.moment.phase == "data" or birth.cause is Cause.ENTERED
        if trail.bad_input or not is_data or moment.phase == "data" or moment.before_forward:
            return trail
        reached = non_finite(source) if isinstance(trail.tags, int) else trail.tags > 0
        label = self.around.label_of(source)
        return replace(
            trail, bad_input=describe_input(moment, label, source.shape, rows_of(reached))
        )

    def _state_among(self, arrivals: list[_Arrival]) -> str | None:
        names = (self.around.state_of(arrival.source) for arrival in arrivals)
        return next(filter(None, names), None)

    def _carried(self, arrivals: list[_Arrival], has_births: bool) -> Iterator[Trail]:
        """The trails that reach the result, with its elements' tags."""
        by_birth: dict[Birth, list[_Arrival]] = {}
        for arrival in arrivals:
            by_birth.setdefault(arrival.trail.birth, []).append(arrival)
        sizes = [self.result.numel(), *(arrival.source.numel() for arrival in arrivals)]
        is_uniform = all(isinstance(arrival.trail.tags, int) for arrival in arrivals)
        is_alone = len(by_birth) < 2 and not (has_births and self._is_aligned)
        if max(sizes) > MOST_TAGGED or not arrivals or (is_uniform and is_alone):
            yield from (arrival.trail.coarse() for arrival in arrivals)
            return
        for own, tags in zip(by_birth.values(), self._tags([*by_birth.values()]), strict=True):
            if elements.highest(compacted := elements.compact(tags, self._bad)):
                yield replace(own[0].trail, tags=compacted)

    def _tags(self, groups: list[list[_Arrival]]) -> list[Tensor]:
        """For each birth's arrivals, their tags in the result."""
        shape, device = self.result.shape, self.result.device
        given = [
            {id(a.source): elements.written_out(a.trail.tags, a.source).to(device) for a in own}
            for own in groups
        ]
        if all(self._lines_up(a.source) for own in groups for a in own):
            return [
                _highest([(tags[id(a.source)] * a.reach).expand(shape) for a in own])
                for own, tags in zip(groups, given, strict=True)
            ]
        operands = {id(tensor) for tensor in self.call.tensors()}
        can_run = self.op.is_built_in and all(operands.issuperset(tags) for tags in given)
        if can_run and self.op.moves and not dict(self._operands).get("accumulate"):
            return [elements.moved(self.call, tags) for tags in given]

        anywhere = [_highest([each.max() for each in tags.values()]) for tags in given]
        guessed = [_highest([elements.by_row(t, shape) for t in tags.values()]) for tags in given]
        found = [row.where(row > 0, tag) for row, tag in zip(guessed, anywhere, strict=True)]
        # What a computed infinity has turned into goes wherever that does, and never outranks it.
        causes = [own[0].trail.birth.cause for own in groups]
        are_faults = {RANK[cause] for cause in causes if cause is not Cause.CONVERTED} == {0}
        rivals = [
            i for i, cause in enumerate(causes) if not are_faults or cause is not Cause.CONVERTED
        ]
        if len(rivals) == 1 or not can_run:
            return found
        alone = {i: elements.reached_alone(self.call, given[i]) for i in rivals}
        by_any = reduce(torch.logical_or, alone.values())
        # Some are reached only together, as when two masks hide a row between them.
        return [tags * (alone.get(i, by_any) | ~by_any) for i, tags in enumerate(found)]


def trail_from_outside(
    values: Tensor, moment: Moment, label: str | None, is_first_use: bool = False
) -> Trail:
    # Of a value that nobody saw made, only -inf passes for a mask.
    is_typed_in = moment.kernel == "from_numpy"
    is_mask = looks_like_mask(values) and (is_typed_in or not (values.real > 0).any())
    cause, bad = Cause.MASK if is_mask else Cause.ENTERED, non_finite(values)
    positions, tags = _tagged(cause, bad, values, bad)
    birth = describe_birth(moment, cause, values, positions, label_of=lambda _: label)
    return Trail(replace(birth, is_first_use=is_first_use), tags)


def describe_input(
    moment: Moment, label: str | None, shape: tuple[int, ...], rows: tuple[int, ...]
) -> str:
    name = f"`{label}`, " if label else ""
    where = f", in rows {list(rows)}" if rows else ""
    return f"{name}the input of shape {list(shape)} to {moment.site}{where}"


def _tagged(cause: Cause, where: Tensor, values: Tensor, bad: Tensor) -> tuple[Tensor, Tags]:
    """The positions of the elements to keep, and the tags. A constant's are all alike."""
    positions = elements.positions_of(where, values)
    if where.numel() > MOST_TAGGED:
        return positions, FIRST_TAG
    if cause in (Cause.MASK, Cause.UNINITIALISED):
        return positions[:1], elements.compact(where.float() * FIRST_TAG, bad)
    return positions[:FIRST_TAG], elements.compact(elements.tagged(positions, where), bad)


def _highest(tags: list[Tensor]) -> Tensor:
    return reduce(torch.maximum, tags)


def _overlap(reach: Tensor, mask: Tensor) -> bool:
    """Most reaches are all or nothing, and those need no further mask."""
    return bool((reach & mask).any() if reach.ndim else reach and mask.any())


def _is_numeric(value: Any) -> bool:
    return any(tensor is value for tensor in floats_in(value))
