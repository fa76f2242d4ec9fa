"""The values that a piece of source reads, looked up in its frame."""

import ast
import cmath
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from .norms import can_be_bad, is_finite
from .objects import reachable

_METADATA = {"shape", "size", "ndim", "dim", "numel", "dtype", "device", "requires_grad"}
_METADATA_FUNCTIONS = {"len", "isinstance", "type", "hasattr", "str", "repr", "print"}
MISSING = object()


def reads_of(node: ast.AST, frame: FrameType) -> Iterator[tuple[ast.expr, Any]]:
    """Each variable, attribute or item whose value `node` depends on. A shape is no value."""
    if _ignores_values(node):
        return
    if isinstance(node, ast.expr) and (value := value_of(node, frame)) is not MISSING:
        yield node, value
        return
    children = [*ast.iter_child_nodes(node)]
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        children[0] = node.func if node.func.attr in _METADATA else node.func.value
    for child in children:
        yield from reads_of(child, frame)


def value_of(node: ast.expr, frame: FrameType) -> Any:
    """That of a plain path such as `self.losses["kl"]`. It calls nothing but properties."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id, MISSING))
    if isinstance(node, ast.Constant):
        return node.value
    if not isinstance(node, ast.Attribute | ast.Subscript):
        return MISSING
    if (owner := value_of(node.value, frame)) is not MISSING:
        with suppress(Exception):
            if isinstance(node, ast.Attribute):
                return getattr(owner, node.attr)
            key = value_of(node.slice, frame)
            if isinstance(owner, list | tuple) or (isinstance(owner, dict) and key in owner):
                return owner[key]
    return MISSING


def bad_values_in(value: Any) -> list[Any]:
    """The non-finite tensors, arrays and numbers that it is, or holds as a plain container."""
    held = value.values() if isinstance(value, dict) else value
    numbers = [*held][-64:] if isinstance(value, dict | list | tuple) else [value]
    found = [number for number in numbers if type(number) is float]
    found += reachable(value, opens=lambda _: False, depth=3)
    return [*filter(is_bad_value, found)]


def is_bad_value(value: Any) -> bool:
    if isinstance(value, Tensor):
        return can_be_bad(value) and not is_finite(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "fc" and not np.isfinite(value).all()
    return isinstance(value, float | complex) and not cmath.isfinite(value)


def _ignores_values(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(attr=name):
            return name in _METADATA
        case ast.Call(func=ast.Name(id=name)):
            return name in _METADATA_FUNCTIONS
        case ast.Compare(ops=[ast.Is() | ast.IsNot()]) | ast.JoinedStr():
            return True
    return False
