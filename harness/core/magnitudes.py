"""How large the values of a failing step were, from its first op to its last."""

from dataclasses import dataclass

from .diagnosis import Phase


@dataclass(frozen=True)
class Magnitude:
    """What one line computed in one module, or what its derivative did."""

    phase: Phase
    module: str | None
    op: str  # the last on that line
    site: str
    largest: float | None  # among the finite results, if there were any
    non_finite: str | None  # "NaN", or else "inf", if there were such results
    dtype: str  # the narrowest of its results
    limit: float  # the largest value that this dtype holds
    is_origin: bool = False


@dataclass(frozen=True)
class Magnitudes:
    lines: tuple[Magnitude, ...]  # in the order in which they ran
