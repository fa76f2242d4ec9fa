"""A risky op whose result is masked afterwards. The same mask then serves for its input."""

import ast
import math
from collections.abc import Iterator

from ..syntax.edits import Code, Part, Replace, called
from ..syntax.terms import Term
from .case import Case, Rewrite, is_boolean, is_mask
from .domains import ELEMENTWISE, risky_operands

_RULE = "masked afterwards"
_MOST_OPS = 8


def masked_afterwards(case: Case) -> Iterator[Rewrite]:
    operands = risky_operands(case)
    if operands:
        yield from _with_safe_inputs(operands)


def masked_data(operand: Term) -> Iterator[Rewrite]:
    """For labels that are NaN on purpose. Any that the script's own mask leaves in stay NaN."""
    consumer = operand.consumer_at(operand.use)
    is_risky = consumer and (consumer.op.startswith("log") or consumer.op in ("div", "sqrt"))
    yield from _with_safe_inputs([(operand, "1.0" if is_risky else "0.0")])


def clipped_afterwards(case: Case) -> Iterator[Rewrite]:
    """A clamp after exp stops the value, but not the infinity in its derivative."""
    if case.guilty.op != "exp":
        return
    consumers = [consumer for consumer, _ in case.guilty.consumers()]
    tops = [_top_of(consumer) for consumer in consumers]
    if tops and all(tops):
        bound = math.ceil(math.log(max(filter(None, tops)))) + 1
        x = case.guilty.args[0]
        edit = Replace(x.use, Code(f"x.clamp(max={bound})", x=x))
        yield Rewrite("exp clipped afterwards", "exact", (edit,))


def _top_of(term: Term | None) -> float | None:
    ops = {"clamp": 2, "clamp_max": 1}
    top = term.argument(ops[term.op], "max") if term and term.op in ops else None
    return top.value if top and top.value and 0 < top.value < math.inf else None


def _with_safe_inputs(operands: list[tuple[Term, str]]) -> Iterator[Rewrite]:
    first = operands[0][0]
    for masking, kept in _masks_after(first, first.use):
        if kept is not None:
            codes = [Code(f"torch.where(keep, x, {safe})", keep=kept, x=x) for x, safe in operands]
        else:  # a triangle
            rest = masking.args[1:]
            codes = [called(f".{masking.op}", x, *rest, **masking.keywords) for x, _ in operands]
            if any(safe != "0.0" for _, safe in operands):
                ones = Code("torch.ones_like(x, dtype=torch.bool)", x=first)
                keep = called(f".{masking.op}", ones, *rest, **masking.keywords)
                codes = [Code(f"torch.where(k, x, {safe})", k=keep, x=x) for x, safe in operands]
        edits = tuple(Replace(x.use, code) for (x, _), code in zip(operands, codes, strict=True))
        is_factor = masking.op == "mul" and not any(map(is_mask, masking.args))
        if is_factor and any(first.is_same(factor) for factor in masking.args):
            note = "Where p is 0, the term and its gradient are 0."
            yield Rewrite("p log p", "except_at_singularity", edits, note, is_presumed=True)
        elif is_factor:
            note = "Where the other factor is 0, so is the product."
            yield Rewrite("zero factor", "except_at_singularity", edits, note, is_presumed=True)
        else:
            yield Rewrite(_RULE, "exact", edits, is_presumed=True)


def _masks_after(operand: Term, mention: ast.AST) -> Iterator[tuple[Term, Part | None]]:
    """Each op that drops some of the elements that follow from the operand, and which it keeps."""
    pending = [(operand.consumer_at(mention), mention, 0, 0)]
    for term, reader, depth, lost_axes in pending:
        if term is None or depth > _MOST_OPS:
            continue
        if term.op in ("tril", "triu") and not lost_axes:
            yield term, None
        elif kept := _kept_by(term, reader):
            yield term, Code("keep.unsqueeze(-1)", keep=kept) if lost_axes else kept
        if _drops_last_axis(term) and not lost_axes:
            lost_axes = 1
        elif not _is_elementwise(term):
            continue
        pending += [(*each, depth + 1, lost_axes) for each in term.consumers()]


def _kept_by(term: Term, reader: ast.AST) -> Part | None:
    match term:
        case Term("where", [condition, a, b]) if reader in (a.use, b.use):
            return condition if reader is a.use else _inverted(condition)
        case Term("masked_fill", [x, mask, *_]) if reader is x.use:
            return _inverted(mask)
        case Term("masked_select", [x, mask]) if reader is x.use:
            return mask
        case Term("index", [x, mask]) if reader is x.use and is_boolean(mask):
            return mask
        case Term("index", [x, Term(node=ast.Name() | ast.Subscript()) as mask]) if reader is x.use:
            return mask
        case Term("mul", [a, b]):
            return _nonzero(b if reader is a.use else a)
    return None


def _nonzero(factor: Term) -> Part | None:
    if is_boolean(factor):
        return factor
    if factor.op in ("float", "half", "to", "type_as") and is_boolean(factor.args[0]):
        return factor.args[0] if factor.use is factor.node else Code("mask != 0", mask=factor)
    seen = factor.seen
    may_be_zero = seen and seen.shape is not None and 0 in (seen.low, seen.high)
    if not (is_mask(factor) or may_be_zero):
        return None
    return Code("mask != 0", mask=factor.args[0] if factor.op == "neg" else factor)


def _inverted(mask: Term) -> Part:
    is_written_here = mask.op == "logical_not" and mask.use is mask.node
    return mask.args[0] if is_written_here else Code("~mask", mask=mask)


def _is_elementwise(term: Term) -> bool:
    reduction = term.keywords.get("reduction")
    is_unreduced = bool(reduction and getattr(reduction.node, "value", None) == "none")
    is_unreduced |= bool(term.module and term.module.settings.get("reduction") == "'none'")
    return term.op in ELEMENTWISE or is_unreduced


def _drops_last_axis(term: Term) -> bool:
    if term.op not in ("sum", "mean") or not (dim := term.argument(1, "dim", "axis")):
        return False
    shape = term.args[0].seen.shape if term.args[0].seen else None
    return dim.value in (-1, len(shape or ()) - 1) and not term.argument(2, "keepdim")
