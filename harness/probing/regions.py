"""Finding the edges of the regions in which something holds."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

_LINEAR_POINTS = 801
_POINTS_A_DECADE = 8
_SMALLEST_DECADE = -12
_SPLITS = 32


def grid(low: float, high: float, dtype: torch.dtype) -> Tensor:
    """Sorted inputs that `dtype` holds: evenly spaced ones, ones of every magnitude, and 0."""
    top = int(torch.tensor(max(abs(low), abs(high), 1.0), dtype=torch.float64).log10().ceil())
    count = (top - _SMALLEST_DECADE) * _POINTS_A_DECADE + 1
    sizes = torch.logspace(_SMALLEST_DECADE, top, count, dtype=torch.float64)
    even = torch.linspace(low, high, _LINEAR_POINTS, dtype=torch.float64)
    points = torch.cat([even, sizes, -sizes, torch.zeros(1)])
    held = points[(low <= points) & (points <= high)].to(dtype)
    return (held[held.isfinite()].double().unique() + 0.0).to(dtype)


def spans(
    holds: Callable[[Tensor], Tensor], inputs: Tensor, bridge: int = 0
) -> Iterator[tuple[float, float]]:
    """Where `holds` is true, to the last representable input at either end.

    Gaps of up to `bridge` inputs are passed over: round-off is right by luck here and there.
    """
    hits = holds(inputs).nonzero().flatten().tolist()
    firsts = [i for n, i in enumerate(hits) if n == 0 or i - hits[n - 1] > bridge + 1]
    lasts = [i for n, i in enumerate(hits) if i == hits[-1] or hits[n + 1] - i > bridge + 1]
    for first, last in zip(firsts, lasts, strict=True):
        yield (
            _edge(holds, inputs[first], inputs[max(first - 1, 0)]),
            _edge(holds, inputs[last], inputs[min(last + 1, len(inputs) - 1)]),
        )


def _edge(holds: Callable[[Tensor], Tensor], inside: Tensor, outside: Tensor) -> float:
    """Narrow the gap between an input where `holds` is true and one where it is not."""
    while inside != outside:
        between = torch.linspace(inside.item(), outside.item(), _SPLITS, dtype=torch.float64)
        points = between.to(inside.dtype)
        hits = holds(points).nonzero().flatten()
        last = min(int(hits[-1]) if len(hits) else 0, _SPLITS - 2)
        if points[last] == inside and points[last + 1] == outside:
            break
        inside, outside = points[last], points[last + 1]
        if torch.nextafter(inside, outside) == outside:
            break
    return inside.item()
