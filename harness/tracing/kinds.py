"""The kinds of failure: what each means, its usual fix, and how to tell them apart."""

from typing import NamedTuple

import torch

from .births import Birth, Cause


class Kind(NamedTuple):
    name: str
    mechanism: str
    fix: str


BAD_DATA = Kind(
    "bad data",
    "The value was already non-finite when it reached the model.",
    "Drop, fill or mask such values where they are made or loaded.",
)
UNINITIALISED = Kind(
    "uninitialised memory",
    "The tensor was allocated without values, and read before all of it was written.",
    "Initialise it, or allocate it with torch.zeros.",
)
CONSTANT = Kind(
    "non-finite constant",
    "A NaN or infinity that was put in as a plain number was never masked out again.",
    "Check where the number comes from. For a mask, use torch.finfo(dtype).min, or keep the masked "
    "positions out of the loss.",
)
MASKED_ROW = Kind(
    "fully masked row",
    "Every entry of a row is -inf, so its softmax is 0/0.",
    "Leave each row one unmasked entry, or mask with torch.finfo(dtype).min.",
)
MASKED_BRANCH = Kind(
    "masked branch",
    "The forward pass discarded a non-finite value, but the backward pass still multiplies it by a "
    "zero gradient, which gives NaN.",
    "Make the op's input safe before the op, with where, clamp or indexing: masking its result is "
    "too late.",
)
INFINITE_ARITHMETIC = Kind(
    "arithmetic on infinity",
    "An infinite operand met 0 or another infinity, and the result is undefined.",
    "Leave the infinite entries out before this op, or use a large finite value in their place.",
)
EMPTY_REDUCTION = Kind(
    "empty reduction",
    "The average is over no elements (or, for a variance, over one), so it is 0/0.",
    "Sum, and divide by the count clamped to at least 1; or skip such batches.",
)
EPSILON_UNDERFLOW = Kind(
    "epsilon underflow",
    "The divisor is 0 in float16, where an epsilon under 6e-8 and small squares round to 0.",
    "Use an epsilon that float16 can hold, such as 1e-4, or do this in float32.",
)
ZERO_BY_ZERO = Kind(
    "0/0",
    "The dividend and the divisor are both 0.",
    "Clamp the divisor away from 0, or leave such entries out before dividing.",
)
DIVISION_BY_ZERO = Kind("division by zero", "The divisor is 0.", ZERO_BY_ZERO.fix)
LOG_AT_ZERO = Kind(
    "log at 0",
    "The logarithm's argument is exactly 0, where its value and its slope are infinite.",
    "Work in log space (log_softmax, logsigmoid), or clamp the argument rather than the result.",
)
ROOT_AT_ZERO = Kind(
    "root at 0",
    "A root, or a power below 1, has a finite value at 0 but an infinite slope.",
    "Put an epsilon under the root, not beside it, or clamp the argument above 0.",
)
DOMAIN_EDGE = Kind(
    "edge of domain",
    "The argument is exactly at the end of the op's domain, where the value or slope is infinite.",
    "Clamp the argument to just inside the domain, or avoid the round trip through the bound.",
)
OUTSIDE_DOMAIN = Kind(
    "outside domain",
    "The op is undefined for this argument, as a root or a logarithm is below 0.",
    "Clamp the argument into the domain: round-off alone can carry it outside.",
)
OVERFLOW = Kind(
    "overflow",
    "Finite operands gave a value too large for the dtype.",
    "Bound or rescale what goes in, work in log space, or use a wider dtype.",
)
DIVERGENCE = Kind(
    "divergence",
    "The loss or the gradients grew step after step until this op overflowed. The op itself is "
    "probably innocent.",
    "Lower the learning rate, normalise the inputs, clip gradients, or bound what amplifies them.",
)
UNKNOWN = Kind(
    "unclassified",
    "The op gave NaN from finite operands, in no pattern that is known here.",
    "Try the op alone on the operands shown.",
)

_LOGS = {"log", "log2", "log10", "log1p", "xlogy", "logit", "kl_div", "binary_cross_entropy"}
_ROOTS = {"sqrt", "rsqrt", "pow", "std", "norm", "linalg_norm", "linalg_vector_norm", "hypot"}
_BOUNDED = {"acos", "asin", "atanh", "acosh", "arccos", "arcsin", "arctanh", "erfinv"}
_AVERAGES = {"mean", "nanmean", "std", "var", "std_mean", "var_mean", "median"}
_DIVISORS = {"div": "other", "reciprocal": "self", "addcdiv": "tensor2"}


def classify(birth: Birth, diverging: bool) -> Kind:
    moment = birth.moment
    if birth.cause is Cause.UNINITIALISED:
        return UNINITIALISED
    if birth.cause is Cause.ENTERED or (birth.cause is Cause.WRITTEN and moment.phase == "data"):
        return BAD_DATA
    if birth.cause in (Cause.WRITTEN, Cause.MASK):
        return CONSTANT
    if birth.cause is Cause.CONVERTED:
        if moment.phase == "backward":
            return MASKED_BRANCH
        if "softmax" in moment.kernel or "attention" in moment.kernel:
            return MASKED_ROW
        return EMPTY_REDUCTION if "nll_loss" in moment.kernel else INFINITE_ARITHMETIC
    kind = (moment.phase == "backward" and _of_derivative(birth)) or _of_value(birth)
    return DIVERGENCE if diverging and kind in (OVERFLOW, UNKNOWN) else kind


def _of_derivative(birth: Birth) -> Kind | None:
    op, argument = birth.moment.site.op, birth.forward_input or 0
    if op in _BOUNDED:
        return DOMAIN_EDGE if abs(argument) <= 1 else OUTSIDE_DOMAIN
    if op in _LOGS:
        return LOG_AT_ZERO
    if op in _ROOTS and argument <= 0:
        return ROOT_AT_ZERO if argument == 0 else OUTSIDE_DOMAIN
    return None


def _of_value(birth: Birth) -> Kind:
    kernel, numbers = birth.moment.kernel, birth.numbers
    is_nan = birth.is_nan
    has_epsilon = birth.moment.site.op not in _DIVISORS
    if kernel in _DIVISORS and numbers.get(_DIVISORS[kernel], 0) == 0:
        if has_epsilon and birth.dtype is torch.float16:
            return EPSILON_UNDERFLOW
        return ZERO_BY_ZERO if is_nan else DIVISION_BY_ZERO
    if kernel in _LOGS:
        return OUTSIDE_DOMAIN if is_nan else LOG_AT_ZERO
    if kernel in _BOUNDED:
        return OUTSIDE_DOMAIN if is_nan else DOMAIN_EDGE
    if kernel in ("sqrt", "rsqrt", "pow") and (is_nan or numbers.get("self") == 0):
        return OUTSIDE_DOMAIN if is_nan else DIVISION_BY_ZERO
    if is_nan and (kernel in _AVERAGES or "loss" in kernel):
        return EMPTY_REDUCTION
    # Sums of products that overflow in both directions come out as NaN.
    accumulates = kernel.endswith(("mm", "mv", "dot", "sum")) or "convolution" in kernel
    return UNKNOWN if is_nan and not accumulates else OVERFLOW
