"""What a torch function does beside returning a result."""

import enum
import inspect
from collections.abc import Callable
from functools import cache, lru_cache
from types import FunctionType
from typing import Any, NamedTuple

import torch

from . import internals

_AUGMENTED = "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift"
_WRITING_OPERATORS = {"__setitem__", *(f"__i{name}__" for name in _AUGMENTED.split())}
_ANNOTATING = {"requires_grad_", "detach_", "register_hook", "retain_grad", "share_memory_"}
_VIEWING_ATTRIBUTES = {"data", "T", "mT", "H", "mH", "real", "imag"}


class Effect(enum.Enum):
    NONE = enum.auto()
    IRRELEVANT = enum.auto()  # to a replay, as reading a shape or `.grad` is
    WRITES = enum.auto()  # the values of its first argument
    ANNOTATES = enum.auto()  # changes that argument's shape, flags or hooks, but not its values
    REBINDS = enum.auto()  # `tensor.data = other`


class Traits(NamedTuple):
    effect: Effect
    may_draw: bool = False  # from a random generator
    is_uninitialised: bool = False  # its result


@lru_cache(maxsize=4096)
def traits_of(func: Callable[..., Any]) -> Traits:
    name = getattr(func, "__name__", "").partition(".")[0]
    if name in ("__get__", "__set__"):
        return Traits(_effect_of_access(name, getattr(func.__self__, "__name__", "")))  # type: ignore[attr-defined]
    if internals.is_profiler_op(func):  # as around each update
        return Traits(Effect.IRRELEVANT)
    if is_collective(func):  # of which most put their results in their first argument
        return Traits(Effect.WRITES)
    tags = _tags_of(name)
    may_draw = _may_draw(func, name)
    if name in _ANNOTATING or torch.Tag.inplace_view in tags:
        return Traits(Effect.ANNOTATES)
    if name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__")):
        return Traits(Effect.WRITES, may_draw)
    return Traits(Effect.NONE, may_draw, "empty" in name.split("_"))


def is_collective(func: Callable[..., Any]) -> bool:
    return getattr(func, "__module__", None) == "torch.distributed.distributed_c10d"


def _may_draw(func: Any, name: str, depth: int = 3) -> bool:
    """Whether it is a random op, or is written in Python and names one."""
    if torch.Tag.nondeterministic_seeded in _tags_of(name):
        return True
    func = inspect.unwrap(func) if isinstance(func, FunctionType) else None
    if not isinstance(func, FunctionType):
        return False
    if func.__closure__ or depth == 0:  # it may call anything
        return True
    names = set(func.__code__.co_names) - {"handle_torch_function", name}
    return any(_may_draw(func.__globals__.get(other), other, depth - 1) for other in names)


def _effect_of_access(method: str, attribute: str) -> Effect:
    if method == "__get__":
        return Effect.NONE if attribute in _VIEWING_ATTRIBUTES else Effect.IRRELEVANT
    setters = {"data": Effect.REBINDS, "requires_grad": Effect.ANNOTATES}
    return setters.get(attribute, Effect.IRRELEVANT)


@cache
def _tags_of(name: str) -> set[torch.Tag]:
    """Those of the aten op that has the same name."""
    packet: Any = None if name.startswith("__") else getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []
    return {tag for overload in overloads for tag in getattr(packet, overload).tags}
