"""Measuring many tensors with one transfer from the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import internals
from .roles import Role, declare_role

declare_role(__file__, Role.CHECKING)


def measure(tensors: Sequence[Tensor], loss: Tensor | None = None) -> list[float]:
    """Each tensor's norm, then the loss. A norm is finite exactly if all the elements are."""
    extra = [] if loss is None else [loss]
    if not tensors:
        return [scalar.item() for scalar in extra]
    was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(False)  # a fraction of the cost of `no_grad`, on a path every step takes
    try:
        values: list[float] = torch.stack([*internals.foreach_norm(tensors), *extra]).tolist()
    except RuntimeError:  # sparse tensors, or tensors on several devices
        return [*map(_careful_norm, tensors), *(scalar.item() for scalar in extra)]
    finally:
        torch.set_grad_enabled(was_enabled)
    if not math.isfinite(sum(values)):
        for index, tensor in enumerate(tensors):
            if not math.isfinite(values[index]):
                values[index] = _careful_norm(tensor)
    return values


def is_finite(tensor: Tensor) -> bool:
    return bool(_stored(tensor).isfinite().all())


def has_nan(tensor: Tensor) -> bool:
    return bool(_stored(tensor).isnan().any())


def _careful_norm(tensor: Tensor) -> float:
    """The norm in units of the largest element: finite values can have a square that overflows."""
    sizes = _stored(tensor).abs()
    peak = sizes.max().item() if sizes.numel() else 0.0
    if peak == 0 or not math.isfinite(peak):
        return peak
    norm: float = peak * (sizes / peak).float().norm().item()
    return min(norm, torch.finfo(torch.float64).max)


def _stored(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()
