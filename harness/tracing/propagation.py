"""Accounting for a non-finite result: what it inherited, and what the op itself made."""

import cmath
from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from ..instrument import internals
from ..instrument.norms import has_nan, non_finite
from .births import Birth, Cause, ForwardValues, Moment, describe_birth, looks_like_mask, rows_of
from .kernel_calls import KernelCall, lines_up
from .lineage import Hop, Lineage, Trail, merged
from .ops import Op, Operands, floats_in, is_bad


def account_for(
    result: Tensor,
    op: Op,
    operands: Operands,
    moment: Moment,
    lineage_of: Callable[[Any], Lineage],
    forward_values: Callable[[], ForwardValues],
    calls_at: Callable[[tuple[int, ...]], tuple[KernelCall, ...]],
) -> tuple[Lineage, list[Birth]]:
    """The lineage of `result`, and the births in it that are new.

    `lineage_of` knows the past of a tensor or a number, and `calls_at` keeps what would make
    one element again.
    """
    bad, nan = non_finite(result), result.isnan()
    aligned = op.is_pointwise or op.is_listwise
    inherited: list[Trail] = []
    births: list[Birth] = []
    from_bad, from_nan = [], []  # for each bad operand, the elements that it can explain

    def born(cause: Cause, where: Tensor) -> None:
        shown = [(name, value) for name, value in operands if _is_numeric(value)]
        birth = describe_birth(moment, cause, result, where, shown, forward_values(), aligned)
        is_computed = cause in (Cause.COMPUTED, Cause.CONVERTED)
        births.append(replace(birth, calls=calls_at(birth.element.index)) if is_computed else birth)

    if op.leaves_uninitialised:
        born(Cause.UNINITIALISED, bad)
        return (Trail(births[0]),), births

    for name, value in operands:
        if not _is_bad_operand(value):
            continue
        source = torch.as_tensor(value, device=result.device)
        reach, nan_reach = _reach(name, source, op, operands, result, aligned)
        if not (_overlap(nan_reach, nan) or _overlap(reach & ~nan_reach, bad)):
            continue
        from_bad.append(reach)
        from_nan.append(nan_reach)
        if known := lineage_of(value):
            inherited += (_met(trail, source, moment) for trail in known)
        elif isinstance(value, Tensor):
            is_first_use = op.name != "from_numpy"
            # Of a value that nobody saw made, only -inf passes for a mask.
            is_mask = looks_like_mask(source) and not (is_first_use and (source.real > 0).any())
            cause = Cause.MASK if is_mask else Cause.ENTERED
            birth = describe_birth(moment, cause, source, non_finite(source))
            births.append(replace(birth, is_first_use=is_first_use))
        else:
            born(_cause_of_constant(value, result, moment), bad)

    nowhere = bad.new_zeros(())
    unexplained = ~reduce(torch.logical_or, from_bad, nowhere)
    if _overlap(unexplained, bad):
        born(Cause.COMPUTED, unexplained & bad)
    from_infinity = ~unexplained & ~reduce(torch.logical_or, from_nan, nowhere)
    if _overlap(from_infinity, nan):
        born(Cause.CONVERTED, from_infinity & nan)
    hop = Hop(moment.site, moment.phase)
    return merged([*(trail.through(hop) for trail in inherited), *map(Trail, births)]), births


def _overlap(reach: Tensor, mask: Tensor) -> bool:
    """Most reaches are all or nothing, and those need no further mask."""
    return bool((reach & mask).any() if reach.ndim else reach and mask.any())


def _is_numeric(value: Any) -> bool:
    return isinstance(value, float) or any(tensor is value for tensor in floats_in(value))


def _is_bad_operand(value: Any) -> bool:
    if isinstance(value, float | complex):
        return not cmath.isfinite(value)
    return _is_numeric(value) and is_bad(value)


def _reach(
    name: str, source: Tensor, op: Op, operands: Operands, result: Tensor, aligned: bool
) -> tuple[Tensor, Tensor]:
    """The elements of `result` that the operand's non-finite values, and its NaNs, can affect."""
    if not (aligned and lines_up(source.shape, result.shape)):
        everywhere, nan_everywhere = result.new_tensor([True, has_nan(source)], dtype=torch.bool)
        return everywhere, nan_everywhere
    bad, nan = non_finite(source), source.isnan()
    given = dict(operands)
    if op.name == "where":
        chosen = given["condition"] if name == "self" else ~given["condition"]
    elif op.name == "masked_fill":
        chosen = given["mask"] if name == "value" else ~given["mask"]
    else:
        return bad, nan
    return bad & chosen, nan & chosen


def _cause_of_constant(value: float, result: Tensor, moment: Moment) -> Cause:
    if cmath.isnan(value):
        return Cause.WRITTEN
    in_data = moment.phase == "data" and not looks_like_mask(internals.base_of(result))
    return Cause.WRITTEN if in_data else Cause.MASK


def _met(trail: Trail, source: Tensor, moment: Moment) -> Trail:
    """Note the input in which bad data first reaches the forward pass."""
    birth = trail.birth
    is_data = birth.moment.phase == "data" or birth.cause is Cause.ENTERED
    if trail.bad_input or not is_data or moment.phase == "data" or moment.before_forward:
        return trail
    return replace(
        trail, bad_input=describe_input(moment, source.shape, rows_of(non_finite(source)))
    )


def describe_input(moment: Moment, shape: tuple[int, ...], rows: tuple[int, ...]) -> str:
    where = f", in rows {list(rows)}" if rows else ""
    return f"the input of shape {list(shape)} to {moment.site}{where}"
