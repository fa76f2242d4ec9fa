"""What follows from using an expression at another place than its own."""

import ast
import re
from collections.abc import Collection, Sequence

from . import flow
from .edits import Replace
from .operations import operation_of
from .source import Source

_GRADIENT_MODES = "no_grad", "inference_mode", "set_grad_enabled"
_CONDITIONAL = ast.Lambda, ast.comprehension, ast.IfExp, ast.BoolOp, *flow.COMPREHENSIONS


def is_pure(source: Source, node: ast.AST, besides: Collection[ast.AST] = ()) -> bool:
    if node in besides:
        return True
    if isinstance(node, ast.Call) and not operation_of(source, node).is_pure:
        return False
    has_effect = isinstance(node, ast.NamedExpr | ast.Yield | ast.YieldFrom | ast.Await)
    return not has_effect and all(is_pure(source, c, besides) for c in ast.iter_child_nodes(node))


def changed_names(
    source: Source, node: ast.AST, at: ast.AST, without: Collection[ast.AST] = ()
) -> list[ast.Name]:
    """The variables in `node` that have another value, or none, at `at`."""
    is_foreign = source.scope_of(node) is not source.scope_of(at)
    return [
        name
        for name in flow.reads_in(node)
        if name.id not in source.imports
        if is_foreign
        or flow.binding(source, name.id, name, without)
        != flow.binding(source, name.id, at, without)
    ]


def leaves_gradient_mode(source: Source, node: ast.AST, at: ast.AST) -> bool:
    """What was computed without gradients must not be computed again with them."""
    blocks = [each for each in source.enclosing(node) if each not in source.enclosing(at)]
    heads = (ast.unparse(item) for each in blocks for item in getattr(each, "items", ()))
    return any(word in head for head in heads for word in _GRADIENT_MODES)


def can_precede(source: Source, node: ast.AST) -> bool:
    """Whether a line before its statement runs just when the node does."""
    statement = source.statement_of(node)
    around = [*source.enclosing(node)]
    within = around[1 : around.index(statement)]
    is_simple = not hasattr(statement, "body") and has_own_lines(source, statement)
    return is_simple and not any(isinstance(n, _CONDITIONAL) for n in within)


def has_own_lines(source: Source, statement: ast.stmt) -> bool:
    start, end = source.range_of(statement)
    before = source.text[:start].rpartition("\n")[2]
    after = source.text[end:].partition("\n")[0].strip()
    return not before.strip() and after[:1] in ("", "#")


def loses_a_write(source: Source, replacement: Replace) -> bool:
    """Whether an in-place op on a variable would go, or would change a copy instead."""
    node, kept = replacement.node, {term.use for _, term in replacement.code.terms()}
    stays_itself = re.fullmatch(r"x\.\w+_\(.*\)", replacement.code.template)
    for method in (source.parents[node], *ast.walk(node)):
        if isinstance(method, ast.Attribute) and flow.is_in_place(method.attr):
            is_kept = not kept.isdisjoint(source.enclosing(method))
            is_temporary = isinstance(method.value, ast.BinOp | ast.Call)
            is_dropped = isinstance(source.parents[source.parents[method]], ast.Expr)
            if not (is_kept or stays_itself or (is_temporary and not is_dropped)):
                return True
    return False


def left_unused(source: Source, replacements: Sequence[Replace]) -> list[ast.stmt]:
    """The assignments whose only readers go with the replaced expressions."""
    kept = {term.use for each in replacements for _, term in each.code.terms()}
    removed: list[ast.AST] = [each.node for each in replacements]

    def is_gone(read: ast.AST) -> bool:
        nearest = next((n for n in source.enclosing(read) if n in kept or n in removed), None)
        return nearest is not None and nearest not in kept

    unused: list[ast.stmt] = []
    while True:
        reads = [read for node in removed for read in flow.reads_in(node) if is_gone(read)]
        for read in reads:
            statement, is_within = flow.binding(source, read.id, read)
            if not isinstance(statement, ast.stmt) or is_within or statement in removed:
                continue
            others = [each for each in source.block_of(statement) if each not in unused]
            if (
                flow.assigned_name(statement) == read.id
                and statement not in source.tree.body  # which another file may import
                and len(others) > 1
                and has_own_lines(source, statement)
                and is_pure(source, statement, besides=kept)
                and not _is_shared(source, statement, read.id)
                and all(map(is_gone, flow.possible_readers(source, statement, read.id)))
            ):
                unused.append(statement)
                removed.append(statement)
                break
        else:
            return unused


def _is_shared(source: Source, statement: ast.stmt, name: str) -> bool:
    nodes = ast.walk(source.scope_of(statement))
    return any(isinstance(n, ast.Global | ast.Nonlocal) and name in n.names for n in nodes)
