"""Drawing batches, and taking them apart."""

import copy
from collections.abc import Callable, Generator, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import torch

from ...core.errors import UsageError
from ...instrument.roles import Role, declare_role

declare_role(__file__, Role.DATA)


def endless(task: Any, generator: torch.Generator) -> Generator[Any, None, None]:
    """The task's batches, restarted whenever they end."""
    while True:
        is_empty = True
        for batch in task.batches(generator):
            is_empty = False
            yield batch
        if is_empty:
            raise UsageError(f"{type(task).__name__}.batches() gave no batch; it must give one")


def to_device(batch: Any, device: torch.device) -> Any:
    return map_leaves(batch, lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf)


def map_leaves(batch: Any, change: Callable[[Any], Any]) -> Any:
    """A batch of the same structure, with `change` applied to all that is no container."""
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*(map_leaves(item, change) for item in batch))
    if isinstance(batch, list | tuple):
        return type(batch)(map_leaves(item, change) for item in batch)
    if isinstance(batch, Mapping) and not hasattr(batch, "to"):
        return {key: map_leaves(value, change) for key, value in batch.items()}
    if is_dataclass(batch) and not isinstance(batch, type):
        changed = copy.copy(batch)
        for field in fields(batch):
            object.__setattr__(changed, field.name, map_leaves(getattr(batch, field.name), change))
        return changed
    return change(batch)
