"""Telling the exceptions that a NaN can cause from the rest."""

import linecache
import re
import traceback
from collections.abc import Iterator
from types import FrameType

_NON_FINITE = re.compile(r"(?<![a-z])(is)?(nans?|infs?|infinity|(non-?|in)?finite)(?![a-z])", re.I)
# What torch's checks say about bad values without naming them.
_OUT_OF_RANGE = re.compile(
    r"positive.definite|singular|converge|ill-conditioned"
    r"|invalid values|within the support|between 0 and 1|probabilit|>= 0|<= 1",
    re.I,
)


def may_come_from_nan(error: BaseException) -> bool:
    """Whether `error` complains of values. Only the tracer can say if they were non-finite."""
    if isinstance(error, NameError | ImportError | AttributeError | SyntaxError | OSError):
        return False
    is_out_of_range = not isinstance(error, SystemExit) and _OUT_OF_RANGE.search(str(error))
    return bool(is_out_of_range) or names_non_finite(error)


def names_non_finite(error: BaseException) -> bool:
    """Whether its message, or the check that raised it, speaks of NaN or infinity."""
    return _NON_FINITE.search(f"{error} {_check_behind(error)}") is not None


def frames_of(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """The frames that `error` passed through, innermost first, without that of `exit()`."""
    frames = reversed(list(traceback.walk_tb(error.__traceback__)))
    return ((frame, n) for frame, n in frames if frame.f_globals.get("__name__") != "_sitebuiltins")


def _check_behind(error: BaseException) -> str:
    """The source of the `assert`, or of the `if` above the `raise` or exit, that gave `error`."""
    frame, number = next(frames_of(error), (None, 0))
    lines = linecache.getlines(frame.f_code.co_filename)[:number] if frame else []
    if not lines or lines[-1].lstrip().startswith(("assert", "if ")):
        return "".join(lines[-1:])
    if not (lines[-1].lstrip().startswith("raise") or isinstance(error, SystemExit)):
        return ""
    outer = (line for line in reversed(lines) if line.strip() and _depth(line) < _depth(lines[-1]))
    header = next(outer, "")
    return header if header.lstrip().startswith(("if ", "elif ")) else ""


def _depth(line: str) -> int:
    return len(line) - len(line.lstrip())
