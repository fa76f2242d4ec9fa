"""Logs and ratios of what exp, softmax or sigmoid made, computed without leaving log space.

Each function in `_LOGS` knows the log of one kind of expression, and asks `log_of` for its parts.
"""

import ast
from dataclasses import replace

from ..syntax.edits import Code, Part, called
from ..syntax.terms import Term, either_order
from .case import Form, is_boolean, is_mask, reduced_over
from .exponentials import exp_beside_one, logit_of

# They only pick or arrange elements, so a log may as well come before them.
_SELECTING = {"gather", "squeeze", "unsqueeze", "view", "reshape", "flatten", "transpose", "t"}
_SELECTING |= {"permute", "diag", "diagonal", "take_along_dim", "index_select", "masked_select"}
_SELECTING |= {"float", "double", "contiguous", "detach", "clone", "expand", "expand_as"}
_BASES = {"log2": "2", "log10": "10"}
_LARGEST_EPSILON = 1e-5


def logarithm(term: Term) -> Form | None:
    match term:
        case Term("log", [inner]):
            return log_of(inner)
        case Term("log2" | "log10" as op, [inner]) if form := log_of(inner):
            return replace(form, code=Code(f"x / math.log({_BASES[op]})", x=form.code))
        case Term("log1p", [Term("exp", [x])]):
            return _softplus(x)
        case Term("log1p", [Term("neg", [inner])]):
            return _log_of_one_minus(inner)
    return None


def ratio(term: Term) -> Form | None:
    """Of two values that may both overflow, or both underflow."""
    if softmax := _as_softmax(term):
        code = Code("torch.softmax(logits, dim=dim)", logits=softmax[0].code, dim=softmax[1])
        return replace(softmax[0], rule="softmax written with exp", code=code)
    match term:
        case Term("div" | "mul" as op, [a, b]) if not term.keywords:
            first, second = log_of(a), log_of(b)
            if first and second and any(each.op == "exp" for each in term.below(3)):
                code = Code(f"torch.exp(a {'-+'[op == 'mul']} b)", a=first.code, b=second.code)
                return _joined("ratio of exps", code, first, second)
    return None


def log_of(term: Term) -> Form | None:
    """None if there is no better way than to take the log."""
    return next(filter(None, (log(term) for log in _LOGS)), None)


def _of_exp(term: Term) -> Form | None:
    return Form("log of exp", Code("exponent", exponent=term.args[0])) if term.op == "exp" else None


def _of_softmax(term: Term) -> Form | None:
    if term.op == "softmax":
        dim, dtype = term.argument(1, "dim"), term.keywords.get("dtype")
        logits = Code("logits", logits=term.args[0])
        return Form("log of softmax", called("F.log_softmax", logits, dim=dim, dtype=dtype))
    if softmax := _as_softmax(term):
        code = called("F.log_softmax", softmax[0].code, dim=softmax[1])
        return replace(softmax[0], rule="log of softmax", code=code)
    return None


def _of_sigmoid(term: Term) -> Form | None:
    logit = logit_of(term)
    return Form("log of sigmoid", Code("F.logsigmoid(logits)", logits=logit)) if logit else None


def _of_sum(term: Term) -> Form | None:
    if term.op not in ("sum", "mean", "cumsum") or not (inner := log_of(term.args[0])):
        return None
    over, logs = reduced_over(term), inner.code
    if over["dim"] is None:
        logs, over = Code("x.flatten()", x=logs), {"dim": Code("0")}
    code = called("torch.logcumsumexp" if term.op == "cumsum" else "torch.logsumexp", logs, **over)
    if term.op == "mean":
        dim = term.argument(1, "dim", "axis")
        count = called(".size", inner.code, dim) if dim else called(".numel", inner.code)
        code = Code("x - math.log(count)", x=code, count=count)
    return replace(inner, rule="log of a sum of exp", code=code)


def _of_addition(term: Term) -> Form | None:
    if exponent := exp_beside_one(term):
        return _softplus(exponent)
    for a, b in either_order(term, "add"):
        if (first := log_of(a)) and (second := log_of(b)):
            code = Code("torch.logaddexp(a, b)", a=first.code, b=second.code)
            return _joined("log of a sum of exp", code, first, second)
        if first and b.value == 1:
            return replace(first, rule="log(1 + exp x)", code=Code("F.softplus(x)", x=first.code))
        if first and 0 < (b.value or 0) <= _LARGEST_EPSILON:
            note = f"It drops the epsilon of {b.value:g}, which log space does not need."
            return replace(first, equivalence="changes_function", note=note)
    return None


def _of_difference(term: Term) -> Form | None:
    match term:
        case Term("sub", [one, inner]) if one.value == 1:
            return _log_of_one_minus(inner)
        case Term("sub", [Term("exp", [x]), Term(value=1)]) | Term("expm1", [x]):
            return Form("log(exp x - 1)", Code("x + torch.log(-torch.expm1(-x))", x=x))
    return None


def _log_of_one_minus(term: Term) -> Form | None:
    match term:
        case Term("square", [Term("tanh", [u])]):
            return Form("log(1 - tanh^2)", Code("2 * (math.log(2) - u - F.softplus(-2 * u))", u=u))
        case Term("exp", [x]):
            return Form("log(1 - exp x)", Code("torch.log(-torch.expm1(x))", x=x))
    logit = logit_of(term)
    return Form("log of sigmoid", Code("F.logsigmoid(-logits)", logits=logit)) if logit else None


def _of_product(term: Term) -> Form | None:
    match term:
        case Term("prod", [x, *_]):
            logs = (log_of(x) or Form("", Code("torch.log(x)", x=x))).code
            return Form("log of a product", called(".sum", logs, **reduced_over(term)))
        case Term("cumprod", [x, *_]):
            logs = (log_of(x) or Form("", Code("torch.log(x)", x=x))).code
            return Form("log of a product", called(".cumsum", logs, dim=term.argument(1, "dim")))
        case Term("mul" | "div" as op, [a, b]) if not term.keywords:
            forms = [form for form in (log_of(a), log_of(b)) if form]
            if not forms:
                return None
            for factor, mask in either_order(term, "mul"):
                if is_mask(mask) and (form := log_of(factor)):
                    hidden = Code("~mask" if is_boolean(mask) else "mask == 0", mask=mask)
                    return replace(form, code=_masked(form.code, hidden))
            code = Code(f"a {'-+'[op == 'mul']} b", a=_any_log(a), b=_any_log(b))
            return _joined(forms[-1].rule, code, *forms)
    return None


def _of_determinant(term: Term) -> Form | None:
    match term:
        case Term("det", [matrix]):
            return Form("log of a determinant", Code("torch.logdet(matrix)", matrix=matrix))
        case Term("abs", [Term("det", [matrix])]):
            code = Code("torch.linalg.slogdet(matrix).logabsdet", matrix=matrix)
            return Form("log of a determinant", code)
    return None


def _of_cosh(term: Term) -> Form | None:
    code = (
        Code("x + F.softplus(-2 * x) - math.log(2)", x=term.args[0]) if term.op == "cosh" else None
    )
    return Form("log of cosh", code) if code else None


def _of_selection(term: Term) -> Form | None:
    if term.op not in {*_SELECTING, "index", "masked_fill"} or not (form := log_of(term.args[0])):
        return None
    rest = term.args[1:]
    if term.op == "index":
        return replace(form, code=Code("x[index]", x=form.code, index=rest[0]))
    if term.op == "masked_fill":
        is_zeroed = len(rest) == 2 and rest[1].value == 0
        return replace(form, code=_masked(form.code, rest[0])) if is_zeroed else None
    return replace(form, code=called(f".{term.op}", form.code, *rest, **term.keywords))


def _as_softmax(term: Term) -> tuple[Form, Part] | None:
    """For u / u.sum(dim), the log of u, and the dim."""
    if term.op != "div" or len(term.args) != 2:
        return None
    above, total = term.args
    dim: Part | None = None
    epsilons = [
        (a, b) for a, b in either_order(total, "add") if 0 < (b.value or 0) <= _LARGEST_EPSILON
    ]
    total = epsilons[0][0] if epsilons else total
    is_widened = total.op in ("unsqueeze", "view", "reshape", "expand_as") or (
        total.op == "index" and "None" in ast.unparse(total.args[1].node)
    )
    total = total.args[0] if is_widened else total
    if total.op != "sum" or not total.args[0].is_same(above) or not (form := log_of(above)):
        return None
    dim, keepdim = total.argument(1, "dim", "axis"), total.argument(2, "keepdim", "keepdims")
    if dim is None:
        dim = Code("0") if above.seen and len(above.seen.shape or ()) == 1 else None
    elif not (is_widened or (keepdim and keepdim.value) or dim.value == 0):
        return None  # the sum is then broadcast along another axis
    if epsilons:
        note = f"It drops the epsilon of {epsilons[0][1].value:g}, which softmax does not need."
        form = replace(form, equivalence="changes_function", note=note)
    return (form, dim) if dim else None


def _softplus(x: Term) -> Form:
    return Form("log(1 + exp x)", Code("F.softplus(x)", x=x))


def _masked(logs: Code, hidden: Part) -> Code:
    return Code("x.masked_fill(mask, -torch.inf)", x=logs, mask=hidden)


def _any_log(term: Term) -> Code:
    form = log_of(term)
    return form.code if form else Code("math.log(x)" if term.is_number else "torch.log(x)", x=term)


def _joined(rule: str, code: Code, *parts: Form) -> Form:
    least_exact = next((part for part in parts if part.equivalence != "exact"), parts[0])
    return replace(least_exact, rule=rule, code=code)


_LOGS = (
    _of_exp,
    _of_softmax,
    _of_sigmoid,
    _of_sum,
    _of_addition,
    _of_difference,
    _of_product,
    _of_determinant,
    _of_cosh,
    _of_selection,
)
