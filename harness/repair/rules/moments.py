"""Sums of squares: variances, norms and distances."""

import ast
from collections.abc import Iterator

from ..syntax.edits import Code, Part, called
from ..syntax.terms import Term, either_order
from .case import Form, reduced_over

_ZERO_SLOPE = "Where the norm is 0, so is its gradient."
_ARRANGING = "unsqueeze", "index", "view", "reshape", "T", "mT", "t", "transpose", "expand"


def variance(term: Term) -> Form | None:
    """The difference cancels to below 0 when the mean is large."""
    match term:
        case Term(
            "sub", [Term("mean", [Term("square", [x]), *_]) as squares, Term("square", [mean])]
        ):
            if mean.op == "mean" and mean.args[0].is_same(x):
                code = called(".var", x, **reduced_over(squares), correction=Code("0"))
                return Form("mean of squares minus squared mean", code)
    return None


def root_of_squares(term: Term) -> Form | None:
    if term.op != "sqrt":
        return None
    code: Code | None = None
    inner = _without_floor(term.args[0])
    match inner:
        case Term("sum", [Term("square", [x]), *_]):
            code = called("torch.linalg.vector_norm", x, **reduced_over(inner))
        case Term("add") if all(
            part.op == "square" and sign > 0 for part, sign in _summands(inner)
        ):
            sides = {f"side{at}": part.args[0] for at, (part, _) in enumerate(_summands(inner))}
            shapes = {side.seen.shape for side in sides.values() if side.seen}
            stack = "[{}]" if len(shapes) <= 1 else "torch.broadcast_tensors({})"
            stack = stack.format(", ".join(sides))
            code = Code(f"torch.linalg.vector_norm(torch.stack({stack}), dim=0)", **sides)
    if code:
        return Form("root of a sum of squares", code, "except_at_singularity", _ZERO_SLOPE)
    if points := _expanded_square(inner):
        code = Code("torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), dim=-1)", **points)
        note = f"{_ZERO_SLOPE} The differences take more memory, by a factor of their dimension."
        return Form("distance by the expanded square", code, "except_at_singularity", note)
    return None


def _without_floor(term: Term) -> Term:
    """A floor at 0 does nothing to a true square."""
    if term.op in ("clamp", "clamp_min") and len(term.args) + len(term.keywords) == 2:
        floor = term.argument(1, "min")
        return term.args[0] if floor and floor.value == 0 else term
    return term.args[0] if term.op == "relu" else term


def _summands(term: Term, sign: float = 1) -> Iterator[tuple[Term, float]]:
    """Each with its constant factor."""
    match term:
        case Term("add" | "sub" as op, [a, b]) if not term.keywords:
            yield from _summands(a, sign)
            yield from _summands(b, sign if op == "add" else -sign)
            return
        case Term("neg", [a]):
            yield from _summands(a, -sign)
            return
    for factor, other in either_order(term, "mul"):
        if factor.value is not None and other.op == "matmul":
            yield other, sign * factor.value
            return
    yield term, sign


def _expanded_square(term: Term) -> dict[str, Part] | None:
    """The two sets of points in |a|^2 + |b|^2 - 2 a b^T."""
    summands = [*_summands(term)]
    products = [(part, sign) for part, sign in summands if part.op == "matmul"]
    if len(summands) != 3 or len(products) != 1:
        return None
    product, sign = products[0]
    a, transposed = product.args
    for factor, other in either_order(a, "mul"):  # as 2 * a @ b.T is read
        a, sign = (other, sign * factor.value) if factor.value is not None else (a, sign)
    if sign != -2 or transposed.op not in ("T", "mT", "t", "transpose", "permute"):
        return None
    b = transposed.args[0]
    first, second = (_squared(part, product) for part, s in summands if part is not product)
    if not (first and second) or any(s != 1 for part, s in summands if part is not product):
        return None
    is_right = any(x.is_same(a) and y.is_same(b) for x, y in [(first, second), (second, first)])
    return {"a": a, "b": b} if is_right else None


def _squared(term: Term, product: Term) -> Term | None:
    """The points whose squared lengths these are."""
    while term.op in _ARRANGING and not isinstance(term.node, ast.Name):
        term = term.args[0]
    match term:
        case Term("sum", [Term("square", [points]), *_]) | Term(
            "square", [Term("norm", [points, *_])]
        ):
            return points
        case Term("diag" | "diagonal", [gram, *_]) if gram.is_same(product):
            return product.args[0]
    return None
