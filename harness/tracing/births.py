"""The birth of non-finite values: the evidence kept of an op that made them."""

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..core.diagnosis import Phase
from ..instrument.norms import non_finite, pieces
from .elements import FIRST_TAG
from .kernel_calls import KernelCall, elements_at, lines_up
from .ops import Operands
from .sites import Site
from .values import Values, as_real, rows_of

_MOST_OPERANDS = 5

next_order = itertools.count().__next__  # for all tracers, since marks outlive their own


class Cause(enum.Enum):
    COMPUTED = enum.auto()  # from finite operands
    ENTERED = enum.auto()  # it came from outside torch, or from before tracing began
    WRITTEN = enum.auto()  # as a constant, outside the steps, or as a NaN
    RECEIVED = enum.auto()  # from another rank
    UNINITIALISED = enum.auto()
    CONVERTED = enum.auto()  # an infinity became NaN
    MASK = enum.auto()  # an infinite constant


# The lowest rank gets the blame. An infinity is often meant, so it ranks below its conversion.
RANK = {
    Cause.COMPUTED: 0,
    Cause.ENTERED: 0,
    Cause.WRITTEN: 0,
    Cause.RECEIVED: 1,
    Cause.UNINITIALISED: 2,
    Cause.CONVERTED: 3,
    Cause.MASK: 4,
}


@dataclass(frozen=True)
class Moment:
    """When and where an op ran."""

    order: int
    step: int
    phase: Phase
    before_forward: bool  # nothing of this step's forward pass had run yet
    site: Site
    kernel: str


class Operand(NamedTuple):
    name: str  # in the kernel's schema, or for what a forward call saved, as in `input`
    whole: Values | None  # None for a plain number
    elements: NDArray[np.float64] | None  # at the birth's, if it lines up with them
    label: str | None = None  # what the user calls it

    @property
    def value(self) -> float | None:
        """At the birth's first element."""
        return None if self.elements is None else float(self.elements[0])

    @property
    def peak(self) -> float:
        if self.value is not None:
            return abs(self.value) if math.isfinite(self.value) else 0.0
        return self.whole.peak if self.whole else 0.0


class Outside(NamedTuple):
    """Where NumPy made a value that then entered torch."""

    site: Site
    problem: str
    ufunc: str
    name: str | None  # that it was assigned to
    gives_nan: bool
    gives_inf: bool


@dataclass(frozen=True)
class Background:
    """Of the forward call at an origin. It is gathered only once the origin is known."""

    label: str | None = None  # of its argument
    given: tuple[str, ...] = ()
    came_from: str | None = None


@dataclass(frozen=True, eq=False)
class Birth:
    """It keeps the op's bad elements in the order of their tags, and is described by the first."""

    moment: Moment
    cause: Cause
    result: Operand
    positions: NDArray[np.int64]  # of those elements, in the flattened result
    rows: tuple[int, ...] = ()
    operands: tuple[Operand, ...] = ()
    saved: tuple[Operand, ...] = ()  # in a backward pass, of the call that is being differentiated
    calls: tuple[KernelCall, ...] = ()  # that may make it again, the most telling first
    is_first_use: bool = False  # the value is older than this op, and nothing saw it made
    background: Background = field(default_factory=Background)
    outside: Outside | None = None
    doubt: str | None = None  # a note on how sure it is where the value was made

    @property
    def site(self) -> Site:
        return self.outside.site if self.outside else self.moment.site

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the births of one line in one step, as in a loop."""
        return self.moment.step, self.moment.phase, self.moment.site, self.cause

    @property
    def whole(self) -> Values:
        assert self.result.whole
        return self.result.whole

    @property
    def value(self) -> float:
        assert self.result.value is not None
        return self.result.value

    @property
    def index(self) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.positions[0], self.whole.shape)))

    @property
    def numbers(self) -> dict[str, float]:
        return {each.name: each.value for each in self.operands if each.value is not None}

    def at(self, tag: int) -> "Birth":
        """The birth of the one element that has this tag."""
        rank = min(FIRST_TAG - tag, len(self.positions) - 1)

        def cut(operand: Operand) -> Operand:
            elements = operand.elements
            return operand._replace(elements=None if elements is None else elements[[rank]])

        result, outside = cut(self.result), self.outside
        # Its array may also hold bad values of another sort, which the line did not make.
        is_nan = math.isnan(result.value or 0)
        is_other = outside and not (outside.gives_nan if is_nan else outside.gives_inf)
        return replace(
            self,
            outside=None if is_other else outside,
            doubt=None if is_other else self.doubt,
            result=result,
            positions=self.positions[[rank]],
            operands=tuple(map(cut, self.operands)),
            saved=tuple(map(cut, self.saved)),
            calls=tuple(call.at_element(rank) for call in self.calls),
        )


def describe_birth(
    moment: Moment,
    cause: Cause,
    result: Tensor,
    positions: Tensor,
    operands: Operands = (),
    saved: Operands = (),
    aligned: bool = False,
    label_of: Callable[[Tensor], str | None] = lambda _: None,
) -> Birth:
    """Keep the elements of `result` at `positions`, and if the op is `aligned` their operands."""

    def kept(name: str, value: Any, is_aligned: bool = aligned) -> Operand:
        if not isinstance(value, Tensor):
            return Operand(name, None, np.full(len(positions), float(value)))
        elements = None
        if is_aligned and lines_up(value.shape, result.shape):
            picked = as_real(elements_at(value.detach(), result.shape, positions))
            elements = np.array(picked.tolist(), dtype=np.float64)
        return Operand(name, Values.of(value), elements, label_of(value))

    def all_kept(named: Operands) -> Sequence[Operand]:
        return [kept(*operand) for operand in named[:_MOST_OPERANDS]]

    return Birth(
        moment,
        cause,
        kept("result", result, True),
        np.array(positions.tolist(), dtype=np.int64),
        rows_of(non_finite(result)),
        tuple(all_kept(operands)),
        tuple(all_kept(saved)),
    )


def looks_like_mask(tensor: Tensor) -> bool:
    """Whether all its elements are 0 or infinite."""
    return all((piece.isinf() | (piece == 0)).all() for piece in pieces(tensor))
