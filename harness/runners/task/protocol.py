"""What a task must offer."""

import inspect
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

from ...core.errors import UsageError


def check_task(task: Any) -> None:
    """Check a task, or its class, against the protocol."""
    kind = task if isinstance(task, type) else type(task)
    if not issubclass(kind, nn.Module):
        raise UsageError(f"{_where(kind)} must be a torch.nn.Module to serve as a task")
    for method, argument in [("batches", "generator"), ("forward", "batch")]:
        if getattr(kind, method, None) in (None, nn.Module.forward):
            raise UsageError(f"{_where(kind)} needs a method {method}(self, {argument})")


def not_a_loss(task: nn.Module, loss: object) -> UsageError:
    if not isinstance(loss, Tensor):
        problem = f"it returned a {type(loss).__name__}"
    elif loss.numel() != 1:
        problem = f"its result has shape {list(loss.shape)}. Reduce it, as with .mean()"
    else:
        problem = "its result has no gradient. Look for .detach(), .item() or no_grad"
    return UsageError(f"forward of {_where(type(task))} must return a scalar loss, but {problem}")


def _where(kind: type) -> str:
    with suppress(TypeError, OSError):
        return f"{kind.__name__} in {inspect.getfile(kind)}"
    return kind.__name__
