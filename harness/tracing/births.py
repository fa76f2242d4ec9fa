"""The birth of non-finite values: the evidence kept of an op that made them."""

import enum
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.diagnosis import Element, Phase
from ..instrument.norms import non_finite, pieces
from .kernel_calls import KernelCall, lines_up
from .ops import Operands
from .sites import Site

_MOST_ROWS = 8
_MOST_OPERANDS = 5


class Cause(enum.Enum):
    COMPUTED = enum.auto()  # from finite operands
    ENTERED = enum.auto()  # it came from outside torch, or from before tracing began
    WRITTEN = enum.auto()  # as a constant, outside the steps, or as a NaN
    UNINITIALISED = enum.auto()
    CONVERTED = enum.auto()  # an infinity became NaN
    MASK = enum.auto()  # an infinite constant


# The lowest rank gets the blame. An infinity is often meant, so it ranks below its conversion.
RANK = {
    Cause.COMPUTED: 0,
    Cause.ENTERED: 0,
    Cause.WRITTEN: 0,
    Cause.UNINITIALISED: 1,
    Cause.CONVERTED: 2,
    Cause.MASK: 3,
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


class ForwardValues(NamedTuple):
    """In a backward pass, what was saved of the call that is being differentiated."""

    input: Tensor | None = None
    result: Tensor | None = None


@dataclass(frozen=True)
class Birth:
    moment: Moment
    cause: Cause
    element: Element  # the first bad one, as it is shown
    is_nan: bool  # that element
    dtype: torch.dtype
    numbers: dict[str, float]  # the operands' values at that element, where they line up with it
    forward_input: float | None = None  # likewise
    is_first_use: bool = False  # the value is older than this op, and nothing saw it made
    calls: tuple[KernelCall, ...] = ()  # that may make it again, the most telling first

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the births of one line in one step, as in a loop."""
        return self.moment.step, self.moment.phase, self.moment.site, self.cause


def describe_birth(
    moment: Moment,
    cause: Cause,
    result: Tensor,
    where: Tensor,
    operands: Operands = (),
    forward: ForwardValues = ForwardValues(),  # noqa: B008 (it is immutable)
    aligned: bool = False,
) -> Birth:
    """Describe the first element of `result` that `where` selects."""
    first = torch.unravel_index(where.flatten().view(torch.uint8).argmax(), result.shape)
    index = tuple(int(position) for position in first)

    def at_element(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        is_aligned = aligned and lines_up(value.shape, result.shape)
        return value.expand(result.shape)[index].item() if is_aligned else None

    def shown(name: str, value: Any) -> str:
        if (number := at_element(value)) is None:
            return f"{name}: {_summary(value)}"
        return f"{name} = {number:.9g}" + (f" ({_dtype(value)})" * isinstance(value, Tensor))

    def as_real(number: Any) -> Any:
        return abs(number) if isinstance(number, complex) else number

    saved = [(f"forward {name}", t) for name, t in forward._asdict().items() if t is not None]
    bad, value = non_finite(result), result[index].item()
    element = Element(
        index,
        f"{value:g}",
        _dtype(result),
        tuple(result.shape),
        int(bad.count_nonzero()),
        rows_of(bad),
        tuple(shown(*operand) for operand in [*saved, *operands][:_MOST_OPERANDS]),
    )
    numbers = {name: as_real(n) for name, v in operands if (n := at_element(v)) is not None}
    forward_input = as_real(at_element(forward.input))
    return Birth(
        moment, cause, element, math.isnan(abs(value)), result.dtype, numbers, forward_input
    )


def rows_of(mask: Tensor) -> tuple[int, ...]:
    """The first few places on the first axis at which it is set."""
    if not mask.ndim:
        return ()
    return tuple(mask.reshape(len(mask), -1).any(1).nonzero()[:_MOST_ROWS, 0].tolist())


def looks_like_mask(tensor: Tensor) -> bool:
    """Whether all its elements are 0 or infinite."""
    return all((piece.isinf() | (piece == 0)).all() for piece in pieces(tensor))


def _summary(tensor: Tensor) -> str:
    described = f"{_dtype(tensor)} {list(tensor.shape)}"
    bounds, bad = [], tensor.numel()
    for piece in pieces(tensor):
        if len(finite := piece[piece.isfinite()]):
            bounds += [
                end.item() for end in (finite.abs() if finite.is_complex() else finite).aminmax()
            ]
            bad -= len(finite)
    if bounds:
        described += f" from {min(bounds):.4g} to {max(bounds):.4g}"
    return described + (f", {bad} non-finite" if bad else "")


def _dtype(value: Any) -> str:
    return str(getattr(value, "dtype", "")).removeprefix("torch.")
