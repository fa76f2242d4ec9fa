"""Telling the exceptions that a NaN can cause from the rest."""

import ast
import linecache
import re
import traceback
from functools import lru_cache
from types import FrameType
from typing import NamedTuple

from torch import Tensor

from .norms import has_nan

_NON_FINITE = re.compile(r"(?<![a-z])(is)?(nans?|infs?|infinity|(non-?|in)?finite)(?![a-z])", re.I)
# What libraries' checks say about bad values without naming them.
_OUT_OF_RANGE = re.compile(
    r"positive.definite|singular|converge|ill-conditioned"
    r"|invalid (values|numeric)|within the support|between 0 and 1|probabilit|>= 0|<= 1",
    re.I,
)
# What torch says of a NaN that was cast to an integer.
_BAD_INDEX = re.compile(r"out of range in self|index -\d{9}|Class values must")
_TEST_OF_VALUES = re.compile(r"\b(all|any|allclose|min|max|item)\(")


class Stop(NamedTuple):
    """A frame that an exception passed through."""

    frame: FrameType
    source: str  # of the expression that was running
    check: str  # of the `assert`, or of the `if` above the `raise` or exit, if that is what ran

    def tensors(self) -> dict[str, Tensor]:
        variables = self.frame.f_locals.items()
        return {name: v for name, v in variables if isinstance(v, Tensor) and not v.is_meta}

    def named_tensors(self) -> list[Tensor]:
        names = re.findall(r"\w+", f"{self.source} {self.check}")
        return [tensor for name, tensor in self.tensors().items() if name in names]


def may_come_from_nan(error: BaseException) -> bool:
    """Whether `error` complains of values. Only the tracer can say if they were non-finite."""
    if isinstance(error, NameError | ImportError | AttributeError | SyntaxError | OSError):
        return False
    is_out_of_range = not isinstance(error, SystemExit) and _OUT_OF_RANGE.search(str(error))
    if is_out_of_range or is_bad_index(error) or names_non_finite(error):
        return True
    return any(  # a NaN fails every comparison
        _TEST_OF_VALUES.search(stop.check) and any(map(has_nan, stop.named_tensors()))
        for stop in stops_of(error)[:1]
    )


def is_bad_index(error: BaseException) -> bool:
    return _BAD_INDEX.search(str(error)) is not None


def names_non_finite(error: BaseException) -> bool:
    """Whether its message, or the check that raised it, speaks of NaN or infinity."""
    check = next((stop.check for stop in stops_of(error)), "")
    return _NON_FINITE.search(f"{error} {check}") is not None


def stops_of(error: BaseException) -> list[Stop]:
    """Innermost first, without the frame of `exit()`."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    stops = []
    for frame, place in zip(frames, traceback.extract_tb(error.__traceback__), strict=False):
        if frame.f_globals.get("__name__") != "_sitebuiltins":
            lines, first = linecache.getlines(place.filename), place.lineno or 1
            source = "".join(lines[first - 1 : place.end_lineno or first])
            stops.append(Stop(frame, source, _check_behind("".join(lines), first, error)))
    return stops[::-1]


def _check_behind(source: str, line: int, error: BaseException) -> str:
    """The test of the `assert` or `if` that ran at `line`, or whose `raise` or exit did."""
    for parent, statement in _statements(source):
        if statement.lineno <= line <= (statement.end_lineno or 0):
            if isinstance(statement, ast.Assert | ast.If) and line <= (
                statement.test.end_lineno or 0
            ):
                return ast.unparse(statement.test)
            is_exit = isinstance(statement, ast.Expr) and isinstance(error, SystemExit)
            if isinstance(parent, ast.If) and (is_exit or isinstance(statement, ast.Raise)):
                return ast.unparse(parent.test)
    return ""


@lru_cache(maxsize=64)
def _statements(source: str) -> list[tuple[ast.AST, ast.stmt]]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # the file has changed since, or is a notebook's cell
        return []
    children = ((node, child) for node in ast.walk(tree) for child in ast.iter_child_nodes(node))
    return [(node, child) for node, child in children if isinstance(child, ast.stmt)]
