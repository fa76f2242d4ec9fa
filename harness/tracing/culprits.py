"""The non-finite tensors behind an exception."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..instrument import internals
from ..instrument.effects import is_collective
from ..instrument.exceptions import bad_values_read, chain_of, nans_branched_on, tensors_in_view
from ..instrument.random_state import RandomState
from .births import Cause
from .calls import Call
from .ops import floats_in, is_bad, is_readable
from .tracer import Tracer


class Evidence(enum.IntEnum):
    AT_HAND = 0  # it takes an experiment to blame them
    STEERED = 1  # the function that gave up had branched on them
    READ = 2  # by the check or the call that failed


class Culprits(NamedTuple):
    tensors: list[Tensor]
    evidence: Evidence


def culprits_of(error: BaseException, tracer: Tracer) -> Culprits:
    """A scalar among them is likely the loss."""
    with internals.unobserved():
        tensors, evidence = _candidates(error, tracer)
    return Culprits([t for t in tensors if t.ndim == 0] or tensors, evidence)


def _candidates(error: BaseException, tracer: Tracer) -> Culprits:
    raised = tracer.calls.raised
    if raised and is_collective(raised[1].func):  # to try it again would be to wait for others
        return Culprits([], Evidence.AT_HAND)
    if raised and raised[0] in chain_of(error):
        given = [t for t in floats_in(internals.tree_leaves(raised[1][1:])) if is_bad(t)]
        given = given or [*floats_in(tracer.last_cast)]
        if given:
            return Culprits(
                given, Evidence.READ if _needs_bad_values(*raised) else Evidence.AT_HAND
            )
    elif read := bad_values_read(error):
        # A number that was read is taken to have come from a scalar.
        scalars = (tensor for tensor in tensors_in_view(error) if tensor.ndim == 0)
        if tensors := [value for value in read if isinstance(value, Tensor)] or [*scalars]:
            return Culprits(tensors, Evidence.READ)
    elif nans := [t for t in nans_branched_on(error) if _is_computed_in_step(t, tracer)]:
        return Culprits(nans, Evidence.STEERED)
    return Culprits(tensors_in_view(error), Evidence.AT_HAND)


def _is_computed_in_step(tensor: Tensor, tracer: Tracer) -> bool:
    """Unlike the gaps in a script's labels, which it may well test for."""
    births = [trail.birth for trail in tracer.marks.of(tensor)]
    moments = [birth.moment for birth in births if birth.cause is Cause.COMPUTED]
    return any(moment.step == tracer.step and not moment.before_forward for moment in moments)


def _needs_bad_values(error: BaseException, call: Call) -> bool:
    """Whether the call ends otherwise once its arguments are finite."""
    random = RandomState.save()
    try:
        with torch.no_grad():
            args, kwargs = internals.tree_map(_healed, (call.args, call.kwargs))
            call.func(*args, **kwargs)
    except Exception as other:
        return repr(other) != repr(error)
    finally:
        random.restore()
    return True


def _healed(value: Any) -> Any:
    if not is_readable(value):
        return value
    if value.dtype in (torch.int32, torch.int64):  # a cast puts a NaN at an end of the range
        ends = torch.iinfo(value.dtype)
        return value.masked_fill((value <= ends.min // 2) | (value >= ends.max // 2), 0)
    return value.nan_to_num(0.5, 0.5, 0.5) if value.is_floating_point() else value.clone()
