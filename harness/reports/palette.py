"""A colour for each variant, from Okabe and Ito's colour-blind-safe set."""

from collections.abc import Iterable
from itertools import cycle

from ..core.runs import NAIVE, SAFE

Colours = dict[str, str]

_FIXED = {NAIVE: "#D55E00", SAFE: "#0072B2"}
_OTHERS = ["#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#999999"]


def colours(variants: Iterable[str]) -> Colours:
    """Give this all of a scenario's variants, so that the colours do not depend on the view."""
    others = sorted(set(variants) - _FIXED.keys())
    return {**_FIXED, **dict(zip(others, cycle(_OTHERS)))}
