"""Which statement gave a variable its value, and who reads that value."""

import ast
from collections.abc import Collection, Iterator
from typing import NamedTuple

from .source import SCOPES, Source

_LOOPS = ast.For, ast.AsyncFor, ast.While
COMPREHENSIONS = ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp


class Binding(NamedTuple):
    """The last statement that may have changed a variable. Equal bindings mean equal values."""

    statement: ast.AST | None  # None for an argument, or a variable of an outer scope
    is_within: bool = False  # the statement is around the reader, as a loop is


def binding(source: Source, name: str, at: ast.AST, without: Collection[ast.AST] = ()) -> Binding:
    for node in source.enclosing(at):
        if isinstance(node, SCOPES):
            break
        if node is not at and _binds_within(node, name):
            return Binding(node, is_within=True)
        if isinstance(node, ast.stmt):
            block = source.block_of(node)
            for earlier in reversed(_flattened(block[: block.index(node)])):
                if earlier not in without and changes(earlier, name):
                    return Binding(earlier)
    return Binding(None)


def definition(source: Source, use: ast.AST) -> ast.AST | None:
    """The one operation whose result a variable, or an attribute of `self`, holds there."""
    if isinstance(use, ast.Attribute) and _is_named(use.value, "self"):
        around = (node for node in source.enclosing(use) if isinstance(node, ast.ClassDef))
        return _only_value(next(around, None), use)
    if not isinstance(use, ast.Name):
        return None
    statement, is_within = binding(source, use.id, use)
    if statement:
        return None if is_within else _value_in(statement, use)
    scope = source.scope_of(use)
    return None if scope is source.tree else _only_value(source.tree, use)


def readers(source: Source, node: ast.AST) -> list[ast.AST]:
    """Where the node's value is used: there itself, or wherever its variable is read."""
    statement = source.statement_of(node)
    names = [n for n in reads_in(source.scope_of(statement)) if definition(source, n) is node]
    is_assigned = isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is node
    if not names:
        return [] if node is statement or (is_assigned and assigned_name(statement)) else [node]
    return [reader for name in names for reader in readers(source, name)]


def possible_readers(source: Source, statement: ast.stmt, name: str) -> Iterator[ast.Name]:
    """All but those that surely read another value."""
    scope = source.scope_of(statement)
    for read in (each for each in reads_in(scope) if each.id == name):
        last, is_within = binding(source, name, read)
        is_other = last and last is not statement and not is_within and _value_in(last, read)
        is_argument = isinstance(scope, ast.FunctionDef) and last is None
        if source.scope_of(read) is not scope or not (is_other or is_argument):
            yield read


def reads_in(node: ast.AST) -> Iterator[ast.Name]:
    for each in ast.walk(node):
        match each:
            case ast.Name(ctx=ast.Load()):
                yield each
            case ast.AugAssign(target=ast.Name() as target):
                yield target


def assigned_name(statement: ast.AST) -> str | None:
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AugAssign(ast.Name(name)):
            return name
        case ast.AnnAssign(ast.Name(name)):
            return name
    return None


def changes(statement: ast.AST, name: str) -> bool:
    stores = (n for n in ast.walk(statement) if isinstance(n, ast.Name) and n.id == name)
    return any(not isinstance(n.ctx, ast.Load) for n in stores) or mutates(statement, name)


def mutates(statement: ast.AST, name: str) -> bool:
    """Whether it may change the object, and not only what the name stands for."""
    for node in ast.walk(statement):
        match node:
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                target: ast.AST = node
            case ast.AugAssign(target):
                pass
            case ast.Call(ast.Attribute(target, method)) if is_in_place(method):
                pass
            case _:
                continue
        while isinstance(target, ast.Attribute | ast.Subscript):
            target = target.value
        if _is_named(target, name):
            return True
    return False


def is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith("_")


def _is_named(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _binds_within(node: ast.AST, name: str) -> bool:
    if isinstance(node, ast.Lambda):
        return any(isinstance(n, ast.arg) and n.arg == name for n in ast.walk(node.args))
    if isinstance(node, COMPREHENSIONS):
        return any(changes(generator.target, name) for generator in node.generators)
    if isinstance(node, ast.With):
        return any(changes(item, name) for item in node.items)
    return isinstance(node, _LOOPS) and changes(node, name)


def _flattened(block: list[ast.stmt]) -> list[ast.stmt]:
    """The body of a `with` always runs."""
    flat = []
    for statement in block:
        if isinstance(statement, ast.With) and not any(i.optional_vars for i in statement.items):
            flat += _flattened(statement.body)
        else:
            flat.append(statement)
    return flat


def _value_in(statement: ast.AST, variable: ast.AST) -> ast.AST | None:
    text = ast.unparse(variable)
    match statement:
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = zip(targets, values, strict=True)
            return next((value for target, value in pairs if ast.unparse(target) == text), None)
        case ast.Assign([target], value) | ast.AnnAssign(target, value=value):
            return value if ast.unparse(target) == text else None
        case ast.AugAssign(target) if ast.unparse(target) == text:
            return statement
        case ast.Expr(ast.Call(ast.Attribute(target, method)) as call) if is_in_place(method):
            return call if ast.unparse(target) == text else None
    return None


def _only_value(within: ast.AST | None, variable: ast.Name | ast.Attribute) -> ast.AST | None:
    """For what is set once and for all, such as a constant or a submodule."""
    nodes, text = [*ast.walk(within)] if within else [], ast.unparse(variable)
    stores = [n for n in nodes if isinstance(getattr(n, "ctx", None), ast.Store)]
    count = sum(ast.unparse(store) == text for store in stores)
    count += sum(isinstance(node, ast.arg) and node.arg == text for node in nodes)
    values = (_value_in(node, variable) for node in nodes if isinstance(node, ast.Assign))
    return next(filter(None, values), None) if count == 1 else None
