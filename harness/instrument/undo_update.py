"""Letting an optimizer have a bad gradient, to see whether it drops that."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from . import internals
from .objects import tensors_in
from .state import SavedState


def may_drop_gradients(optimizer: Optimizer) -> bool:
    """Torch's own never do, unless a hook does it for them."""
    is_torchs = type(optimizer).__module__.startswith("torch.optim.")
    return not is_torchs or internals.has_own_step_hooks(optimizer)


def is_told_to_skip(optimizer: Optimizer) -> bool:
    """GradScaler calls a fused optimizer at every step, and leaves the skipping to it."""
    return bool(getattr(optimizer, "found_inf", False))


def keep_for_undoing(optimizer: Optimizer) -> Callable[[], None]:
    """Copy the weights and the state, to the CPU. The result puts them back."""
    dicts: list[Any] = [optimizer.state, *optimizer.param_groups, *optimizer.state.values()]
    dicts = [each for each in dicts if isinstance(each, dict)]
    tensors = [weight for group in optimizer.param_groups for weight in group["params"]]
    tensors += [tensor for held in optimizer.state.values() for tensor in tensors_in(held)]
    copies = [tensor.detach().to("cpu", copy=True) for tensor in tensors]
    places = SavedState(dicts, [*map(dict, dicts)])

    def undo() -> None:
        places.restore()
        with torch.no_grad():
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.data.copy_(copy)

    return undo
