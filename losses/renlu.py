"""Renlu: x ** alpha for positive x, else 0."""

import torch
from torch import Tensor


def naive(x: Tensor, alpha: float) -> Tensor:
    """The power of a ReLU. For alpha > 1, n layers compound to x ** (alpha ** n) and overflow."""
    return torch.relu(x) ** alpha


def masked(x: Tensor, alpha: float) -> Tensor:
    """Raise only the positive entries. This is the same function, so it overflows alike."""
    out = torch.relu(x).clone()
    positive = out > 0
    out[positive] = (out[positive] ** alpha).to(out.dtype)  # CUDA's autocast gives float32
    return out


def safe(x: Tensor, alpha: float, knee: float = 0.25) -> Tensor:
    """Renlu with a bounded slope, so that a stack of them grows no faster than a stack of ReLUs.

    It departs from `naive` where that one is steep. For alpha >= 1 it follows the tangent above
    `knee`. For alpha < 1 it follows the chord from 0 to `knee`. Elsewhere the two are equal.
    """
    x = torch.relu(x)
    slope = knee ** (alpha - 1)
    above = x > knee
    if alpha < 1:
        return torch.where(above, torch.where(above, x, knee) ** alpha, slope * x)
    return torch.where(above, knee, x) ** alpha + alpha * slope * torch.relu(x - knee)
