"""Telling the exceptions that a NaN can cause from the rest."""

import linecache
import re
import traceback
from collections.abc import Iterator
from types import FrameType

# What torch's checks say about bad values, and what people write in checks of their own.
_ABOUT_VALUES = re.compile(
    r"(?<![a-z])(is)?(nans?|infs?|infinity|(non-?|in)?finite)(?![a-z])"
    r"|positive.definite|singular|converge|ill-conditioned"
    r"|invalid values|within the support|between 0 and 1|probabilit|>= 0|<= 1",
    re.IGNORECASE,
)


def may_come_from_nan(error: BaseException) -> bool:
    """Whether `error` complains of values. Only the tracer can say if they were non-finite."""
    if isinstance(error, NameError | ImportError | AttributeError | SyntaxError | OSError):
        return False
    text = str(error)
    if frames := list(frames_of(error)):
        frame, line = frames[0]
        lines = [linecache.getline(frame.f_code.co_filename, line - back) for back in (2, 1, 0)]
        if lines[-1].lstrip().startswith(("raise", "assert")):
            text += "".join(lines)
    return _ABOUT_VALUES.search(text) is not None


def frames_of(error: BaseException) -> Iterator[tuple[FrameType, int]]:
    """The frames that `error` passed through, innermost first."""
    return reversed(list(traceback.walk_tb(error.__traceback__)))
