"""Numbers as people type them, where YAML or Hydra would read something else."""

import re

COMMA_CURE = "Write a point for a decimal comma, and no commas between thousands."

# No list of numbers goes on with a leading zero. 0,5 may well be a list.
_ONE_NUMBER = re.compile(r"[-+]?(0|[1-9]\d*),0\d+([eE][-+]?\d+)?")
_NUMBER = re.compile(r"[-+]?(\d[\d_.,]*|[.,]\d+)([eE][-+]?\d+)?")
# Not 1.000, which is a thousand to many.
_WHOLE = re.compile(r"\d+\.0|\d+(\.\d*)?[eE]\+?\d+")


def is_split_number(text: str) -> bool:
    """Whether the two sides of a comma are one number, as in 0,001 and 10,000."""
    return _ONE_NUMBER.fullmatch(text) is not None


def hidden_base(number: str) -> int | None:
    """8 for 0100 and 60 for 1:30, which YAML reads as 64 and 90. 007 is 7 either way."""
    if ":" in number:
        return 60
    digits = number.lstrip("+-").replace("_", "")
    return 8 if re.fullmatch(r"0+[1-7][0-7]+", digits) else None


def looks_numeric(text: str) -> bool:
    return _NUMBER.fullmatch(text.strip()) is not None


def whole(text: str) -> int | None:
    """The count that a float such as 1e4 stands for, if it is one."""
    return int(float(text)) if _WHOLE.fullmatch(text) and float(text).is_integer() else None
