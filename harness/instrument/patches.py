"""Replacing an attribute for a while."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any


@contextmanager
def intercepted(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Send calls of `owner.name` to `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
