"""Looking into the Python objects that pass through a call."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .roles import Role, role_of_file

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
MOST_ITEMS = 1024  # a longer container is a data set or a history

_DEPTH = 6
_CONTAINERS = (dict, list, tuple, deque)
_CLOSED = (Tensor, nn.Module, Optimizer, type, ModuleType)


def reachable(value: Any, opens: Callable[[type], bool], depth: int = _DEPTH) -> Iterator[Any]:
    """`value` and all within it, but for atoms. `opens` says whose attributes count as within.

    Torch's pytree stops at objects that nobody has registered, as most batches and caches are.
    """
    if type(value) in ATOMS:
        return
    yield value
    if depth <= 0 or isinstance(value, _CLOSED):
        return
    if isinstance(value, _CONTAINERS):
        items = value.values() if isinstance(value, dict) else value
        for item in tuple(items) if len(items) <= MOST_ITEMS else ():
            if type(item) is Tensor:
                yield item
            elif type(item) not in ATOMS:
                yield from reachable(item, opens, depth - 1)
    elif opens(type(value)) and type(attributes := getattr(value, "__dict__", None)) is dict:
        yield from reachable(attributes, opens, depth - 1)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if type(value) in (tuple, list) and value and isinstance(value[0], Tensor):  # of any length
        return [tensor for item in value for tensor in tensors_in(item)]
    return [found for found in reachable(value, is_not_standard) if isinstance(found, Tensor)]


def is_users(kind: type) -> bool:
    return _role_of_class(kind) is Role.USER


def is_not_standard(kind: type) -> bool:
    """Queues, loggers and the like are shared with other threads, and hold no tensor."""
    return kind.__module__.partition(".")[0] not in sys.stdlib_module_names


def _role_of_class(kind: type) -> Role:
    if kind.__module__ == "__main__":  # which has no file in a notebook
        return Role.USER
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return role_of_file(file) if file else Role.PLUMBING
