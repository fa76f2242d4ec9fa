"""The arguments of the running call, by the expressions that its caller wrote."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..instrument.roles import Role
from ..instrument.syntax import nodes_around, span_of
from .calls import Call, torch_name
from .ops import is_readable
from .sites import Caller, frames

_LONGEST_LABEL = 48
_OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
_OPERATORS[ast.MatMult] = "matmul"

Labelled = list[tuple[str, Tensor]]


class Arguments(NamedTuple):
    own: Labelled  # of the call on the innermost line
    given: Labelled  # to the outermost module of a library, if that line is a library's

    def label_of(self, tensor: Tensor) -> str | None:
        """Torch may have reshaped the argument on its way to the kernel."""
        for label, argument in (*self.given, *self.own):
            is_shared = argument.untyped_storage() is tensor.untyped_storage()
            if is_shared and _extent(argument) == _extent(tensor):
                return label
        return None


def arguments_of(call: Call | None, recorded: Caller) -> Arguments:
    own: Labelled | None = None
    given: Labelled = []
    for role, frame in frames(recorded):
        if role is Role.MODULE_CALL:
            variables = frame.f_locals
            call = Call(variables["self"], variables["args"], variables["kwargs"])
        elif role is Role.USER or role is Role.LIBRARY:
            labelled = _labelled(call, expression_in(frame)) if call else []
            if own is None:
                own = labelled
            elif call:
                given = labelled
            if role is Role.USER:
                break
            call = None
    return Arguments(own or [], given)


def _extent(tensor: Tensor) -> tuple[Any, int]:
    return tensor.storage_offset(), tensor.numel()


def expression_in(frame: Any) -> ast.AST | None:
    nodes = nodes_around(frame.f_code.co_filename, span_of(frame.f_code, frame.f_lasti))
    return nodes[-1] if nodes else None


def _labelled(call: Call, node: ast.AST | None) -> Labelled:
    written = positional(call, node)
    labels = [*map(_text, written)] if len(written) == len(call.args) else _parameters(call)
    is_module = isinstance(call.func, nn.Module)
    # A model's inputs are known by their keywords, and a function's by what is passed.
    keywords = {} if is_module else {k.arg: _text(k.value) for k in getattr(node, "keywords", ())}
    if not (written or is_module):
        return []
    pairs = [*zip(labels, call.args, strict=False)]
    pairs += [(keywords.get(key, key), value) for key, value in call.kwargs.items()]
    return [found for label, value in pairs if label for found in _tensors(label, value)]


def _tensors(label: str, value: Any) -> Iterator[tuple[str, Tensor]]:
    if is_readable(value):
        yield label, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            if isinstance(item, Tensor):
                yield from _tensors(f"{label}[{key!r}]", item)


def positional(call: Call, node: ast.AST | None) -> list[ast.expr]:
    """The expressions of its positional arguments. None unless `node` is surely this call."""
    raw_name = getattr(call.func, "__name__", "")
    name = torch_name(raw_name)
    if isinstance(node, ast.Call) and not any(isinstance(a, ast.Starred) for a in node.args):
        if isinstance(call.func, nn.Module):
            return node.args
        called = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        if torch_name(called) != name:
            return []
        if isinstance(node.func, ast.Attribute) and getattr(Tensor, raw_name, None) is call.func:
            return [node.func.value, *node.args]
        return node.args[: len(call.args)]
    if isinstance(node, ast.AugAssign) and _OPERATORS.get(type(node.op)) == name:
        return [node.target, node.value]
    if isinstance(node, ast.BinOp) and _OPERATORS.get(type(node.op)) == name:
        if raw_name.startswith("__r") or isinstance(node.left, ast.Constant):
            return [node.right, node.left]
        # Torch does not tell `number * tensor` from `tensor * number`.
        is_sure = name not in ("add", "mul") or isinstance(node.right, ast.Constant)
        if is_sure or all(isinstance(value, Tensor) for value in call.args):
            return [node.left, node.right]
    return []


def _parameters(call: Call) -> list[str | None]:
    with suppress(AttributeError, TypeError, ValueError):
        parameters = inspect.signature(call.func.forward).parameters.values()  # type: ignore[attr-defined]
        return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    return []


def _text(node: ast.expr) -> str | None:
    text = ast.unparse(node)
    return text if len(text) <= _LONGEST_LABEL else None
