"""The birth of non-finite values: the evidence kept of an op that made them."""

import enum
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.diagnosis import Element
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
    phase: str
    before_forward: bool  # nothing of this step's forward pass had run yet
    site: Site
    kernel: str


@dataclass(frozen=True)
class Birth:
    moment: Moment
    cause: Cause
    element: Element
    numbers: dict[str, float]  # the operands' values at that element, where they line up with it

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for the births of one line in one step, as in a loop."""
        return self.moment.step, self.moment.phase, self.moment.site, self.cause


def describe_birth(
    moment: Moment, cause: Cause, result: Tensor, where: Tensor, operands: Operands, aligned: bool
) -> Birth:
    """Describe the first element of `result` that `where` selects."""
    first = torch.unravel_index(where.flatten().byte().argmax(), result.shape)
    index = tuple(int(position) for position in first)
    bad = ~result.isfinite()
    rows = bad.reshape(len(bad), -1).any(1).nonzero()[:_MOST_ROWS, 0].tolist() if bad.ndim else []
    numbers: dict[str, float] = {}
    shown = []
    for name, value in operands:
        if isinstance(value, Tensor) and not (aligned and lines_up(value, result)):
            shown.append(f"{name}: {_summary(value)}")
            continue
        number = value.expand(result.shape)[index].item() if isinstance(value, Tensor) else value
        numbers[name] = abs(number) if isinstance(number, complex) else number
        dtype = f" ({_dtype(value)})" if isinstance(value, Tensor) else ""
        shown.append(f"{name} = {number:.9g}{dtype}")
    element = Element(
        index,
        f"{result[index].item():g}",
        _dtype(result),
        tuple(result.shape),
        int(bad.sum()),
        tuple(rows),
        tuple(shown[:_MOST_OPERANDS]),
    )
    return Birth(moment, cause, element, numbers)


def lines_up(operand: Tensor, result: Tensor) -> bool:
    sizes = zip(reversed(operand.shape), reversed(result.shape), strict=False)
    return operand.ndim <= result.ndim and all(size in (1, full) for size, full in sizes)


def looks_like_mask(tensor: Tensor) -> bool:
    """Whether all its elements are 0 or infinite."""
    return bool((tensor.isinf() | (tensor == 0)).all())


def _summary(tensor: Tensor) -> str:
    described = f"{_dtype(tensor)} {list(tensor.shape)}"
    finite = tensor[tensor.isfinite()]
    if finite.numel():
        low, high = (finite.abs() if finite.is_complex() else finite).aminmax()
        described += f" from {low.item():.4g} to {high.item():.4g}"
    if bad := math.prod(tensor.shape) - finite.numel():
        described += f", {bad} non-finite"
    return described


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
