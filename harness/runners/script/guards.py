"""Seeing the losses that a script's own NaN check keeps from `backward()`."""

import ast
import builtins
import sys
from collections.abc import Callable
from types import CodeType

from torch import Tensor

from ...instrument.norms import is_finite

_HOOK = "__nan_harness_guard__"
_CHECKS = {"isnan", "isinf", "isfinite"}


def compile_guarded(
    source: bytes, path: str, on_bad_loss: Callable[[list[Tensor], bool], None]
) -> CodeType:
    """Compile a script, with a call added wherever a NaN check skips a step or leaves the loop.

    If a non-finite loss is at hand there, `on_bad_loss` gets it, and whether training goes on.
    """

    def hook(goes_on: bool) -> None:
        if losses := [value for value in sys._getframe(1).f_locals.values() if _is_bad_loss(value)]:
            on_bad_loss(losses, goes_on)

    setattr(builtins, _HOOK, hook)
    tree = ast.parse(source, path)
    for guard in _guards(tree):
        jump = guard.body[-1]
        goes_on = ast.Constant(isinstance(jump, ast.Continue))
        call = ast.Expr(ast.Call(ast.Name(_HOOK, ast.Load()), [goes_on], []))
        guard.body.insert(-1, ast.copy_location(call, jump))
    return compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)


def _guards(tree: ast.AST) -> set[ast.If]:
    return {
        node
        for loop in ast.walk(tree)
        if isinstance(loop, ast.For | ast.While) and "backward" in _names_in(loop)
        for node in ast.walk(loop)
        if isinstance(node, ast.If)
        and _CHECKS & _names_in(node.test)
        and isinstance(node.body[-1], ast.Break | ast.Continue | ast.Return)
    }


def _names_in(tree: ast.AST) -> set[str]:
    return {getattr(node, "attr", None) or getattr(node, "id", "") for node in ast.walk(tree)}


def _is_bad_loss(value: object) -> bool:
    if not isinstance(value, Tensor):
        return False
    return value.grad_fn is not None and value.numel() == 1 and not is_finite(value)
