"""The source of the instruction that a frame is running."""

import ast
import linecache
from functools import lru_cache
from itertools import islice
from types import CodeType
from typing import NamedTuple


class Span(NamedTuple):
    """Without columns, as under `-X no_debug_ranges`, it stands for whole lines."""

    line: int
    end_line: int
    column: int | None
    end_column: int | None


@lru_cache(maxsize=4096)
def span_of(code: CodeType, instruction: int) -> Span:
    line, end, column, end_column = next(islice(code.co_positions(), instruction // 2, None))
    return Span(line or 0, end or line or 0, column, end_column)


def nodes_around(path: str, span: Span) -> list[ast.AST]:
    """The nodes that hold the span, from the module inwards. None if the source is not at hand."""
    tree = _parsed("".join(linecache.getlines(path)))
    nodes: list[ast.AST] = [tree] if tree else []
    while nodes and (inner := _child_around(nodes[-1], span)):
        nodes.append(inner)
    return nodes


def statement_at(path: str, span: Span) -> ast.stmt | None:
    return next((n for n in reversed(nodes_around(path, span)) if isinstance(n, ast.stmt)), None)


def _child_around(node: ast.AST, span: Span) -> ast.AST | None:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.expr | ast.keyword | ast.ExceptHandler):
            if _holds(child, span):
                return child
        elif _child_around(child, span):  # it has no position of its own
            return child
    return None


def _holds(node: ast.stmt | ast.expr | ast.keyword | ast.ExceptHandler, span: Span) -> bool:
    if span.column is None or span.end_column is None:
        return isinstance(node, ast.stmt) and node.lineno <= span.line <= (node.end_lineno or 0)
    starts = (node.lineno, node.col_offset) <= (span.line, span.column)
    return starts and (span.end_line, span.end_column) <= (node.end_lineno, node.end_col_offset)


@lru_cache(maxsize=32)
def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):  # the file has changed since, or has a notebook's magics
        return None
