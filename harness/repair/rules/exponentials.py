"""Functions that were written out with exp, and that torch has whole."""

from collections.abc import Iterator

from ..syntax.edits import Code, Part
from ..syntax.terms import Term, either_order
from .case import Form, negated


def exp_beside_one(term: Term) -> Term | None:
    """The z of 1 + exp(z)."""
    for one, other in either_order(term, "add"):
        if one.value == 1 and other.op == "exp":
            return other.args[0]
    return None


def logit_of(term: Term) -> Part | None:
    """The z for which the term is sigmoid(z)."""
    match term:
        case Term("sigmoid", [z]):
            return z
        case Term("sub", [one, p]) if one.value == 1 and (logit := logit_of(p)):
            return negated(logit) if isinstance(logit, Term) else Code("-z", z=logit)
        case Term("reciprocal", [below]) if exponent := exp_beside_one(below):
            return negated(exponent)
        case Term("pow", [below, power]) if power.value == -1 and (x := exp_beside_one(below)):
            return negated(x)
        case Term("div", [above, below]) if exponent := exp_beside_one(below):
            if above.value == 1:
                return negated(exponent)
            return exponent if above.op == "exp" and above.args[0].is_same(exponent) else None
    return None


def sigmoid_by_exp(term: Term) -> Form | None:
    """Each divisor 1 + exp(z) of a product is a sigmoid, with or without an exp(z) above it."""
    if term.op in ("reciprocal", "pow") and (logit := logit_of(term)):
        return Form("sigmoid written with exp", Code("torch.sigmoid(logits)", logits=logit))
    above, below = _factors(term) if term.op in ("div", "mul") else ([], [])
    sigmoids: list[Part] = []
    for divisor in [*below]:
        if exponent := exp_beside_one(divisor):
            below.remove(divisor)
            twin = next((f for f in above if f.op == "exp" and f.args[0].is_same(exponent)), None)
            above = [factor for factor in above if factor is not twin]
            logit = exponent if twin else negated(exponent)
            sigmoids.append(Code("torch.sigmoid(logits)", logits=logit))
    if not sigmoids:
        return None
    factors: list[Part] = [*(factor for factor in above if factor.value != 1), *sigmoids]
    product, *others = factors
    for sign, factor in [*(("*", each) for each in others), *(("/", each) for each in below)]:
        product = Code(f"x {sign} factor", x=product, factor=factor)
    return Form("sigmoid written with exp", Code("x", x=product))


def tanh_by_exp(term: Term) -> Form | None:
    match term:
        case Term("div", [Term("sub", [Term("exp", [x]) as up, down]), Term("add") as below]):
            if not any(a.is_same(up) and b.is_same(down) for a, b in either_order(below, "add")):
                return None
            if down.value == 1:
                return Form("tanh written with exp", Code("torch.tanh(x / 2)", x=x))
            if down.op == "exp" and down.args[0].op == "neg" and down.args[0].args[0].is_same(x):
                return Form("tanh written with exp", Code("torch.tanh(x)", x=x))
    return None


def root_of_exp(term: Term) -> Form | None:
    match term:
        case Term("sqrt", [Term("exp", [x])]):
            return Form("root of an exp", Code("torch.exp(0.5 * x)", x=x))
    return None


def inverse_of_inverse(term: Term) -> Form | None:
    match term:
        case Term("atanh", [Term("tanh", [x])]) | Term("logit", [Term("sigmoid", [x])]):
            return Form(f"{term.op} of {term.args[0].op}", Code("x", x=x))
    return None


def near_one(term: Term) -> Form | None:
    """These round to 0 for a small x."""
    match term:
        case Term("sub", [Term("exp", [x]), one]) if one.value == 1:
            return Form("exp(x) - 1", Code("torch.expm1(x)", x=x))
        case Term("sub", [one, Term("exp", [x])]) if one.value == 1:
            return Form("exp(x) - 1", Code("-torch.expm1(x)", x=x))
        case Term("log", [Term("sub", [one, x])]) if one.value == 1:
            return Form("log(1 + x)", Code("torch.log1p(-x)", x=x))
        case Term("log", [inner]):
            for one, x in either_order(inner, "add"):
                if one.value == 1:
                    return Form("log(1 + x)", Code("torch.log1p(x)", x=x))
    return None


def _factors(term: Term) -> tuple[list[Term], list[Term]]:
    """Those that multiply, and those that divide. A variable is left whole."""
    above, below = list[Term](), list[Term]()
    for factor, divides in _flattened(term, False):
        (below if divides else above).append(factor)
    return above, below


def _flattened(term: Term, divides: bool) -> Iterator[tuple[Term, bool]]:
    match term:
        case Term("mul" | "div" as op, [a, b]) if term.use is term.node and not term.keywords:
            yield from _flattened(a, divides)
            yield from _flattened(b, divides != (op == "div"))
        case Term("square", [a]) if exp_beside_one(a):
            yield from [(a, divides)] * 2
        case _:
            yield term, divides
