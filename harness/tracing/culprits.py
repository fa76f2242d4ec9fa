"""The non-finite tensors behind an exception."""

from collections.abc import Iterator

from torch import Tensor

from ..instrument import internals
from ..instrument.exceptions import is_bad_index, may_come_from_nan, names_non_finite, stops_of
from ..instrument.norms import has_nan
from ..instrument.roles import Role, role_of
from .ops import floats_in, is_bad
from .tracer import Tracer


def culprits_of(error: BaseException, tracer: Tracer) -> list[Tensor]:
    """Those that the code which raised `error` was looking at. A scalar is likely the loss."""
    if not may_come_from_nan(error):
        return []
    for values in _in_view_of(error, tracer):
        if bad := [t for t in floats_in(internals.tree_leaves(values)) if is_bad(t)]:
            return [t for t in bad if t.ndim == 0] or bad
    return []


def _in_view_of(error: BaseException, tracer: Tracer) -> Iterator[object]:
    """Groups of values, the likeliest cause first."""
    if tracer.calls.raised and tracer.calls.raised[0] is error:
        yield tracer.calls.raised[1][1:]
        yield tracer.last_cast if is_bad_index(error) else None
        return
    is_explicit = names_non_finite(error)
    for stop in stops_of(error):
        tensors = list(stop.tensors().values())
        if role_of(stop.frame.f_code) not in (Role.USER, Role.LIBRARY):
            yield tensors
            continue
        yield stop.named_tensors()  # a script's frame holds much else, such as masks
        if is_explicit:
            yield [tensor for tensor in tensors if tensor.ndim == 0 or has_nan(tensor)]
