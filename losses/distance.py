"""Distances between all pairs of points: (..., n, dim) to (..., n, n)."""

import torch
from torch import Tensor

from ._precision import widen


def naive(points: Tensor) -> Tensor:
    """The root of the expanded square, whose slope is infinite where two points coincide."""
    return _squared(points).sqrt()


def relu(points: Tensor) -> Tensor:
    """Centre, and rectify before the root. ReLU's backward discards the root's NaN."""
    centred = points - points.mean(-2, keepdim=True)
    return _squared(centred).relu().sqrt()


def masked(points: Tensor) -> Tensor:
    """Take the root of the positive entries only."""
    squared = _squared(points)
    positive = squared > 0
    distances = torch.zeros_like(squared)
    distances[positive] = squared[positive].sqrt()
    return distances


def threshold(points: Tensor) -> Tensor:
    """Floor the square at 1e-5, so no distance is under 0.003."""
    return _squared(points).clamp(min=1e-5).sqrt()


def safe(points: Tensor) -> Tensor:
    """The norm of coordinate differences, with gradient 0 where two points coincide.

    It replaces sqrt(|a|² + |b|² - 2a·b), which cancels to 0 or below for near points. It takes
    `dim` times the memory.
    """
    wide = widen(points)
    offsets = wide.unsqueeze(-2) - wide.unsqueeze(-3)
    largest = offsets.detach().abs().amax(-1)
    coincide = largest == 0
    # Squares in this unit neither overflow nor vanish.
    unit = largest.clamp(min=torch.finfo(wide.dtype).tiny)
    squared = (offsets / unit.unsqueeze(-1)).square().sum(-1)
    length = unit * torch.where(coincide, 1.0, squared).sqrt()
    return torch.where(coincide, 0.0, length).to(points.dtype)


def _squared(points: Tensor) -> Tensor:
    norms = points.square().sum(-1)
    squared = norms.unsqueeze(-1) + norms.unsqueeze(-2) - 2 * points @ points.mT
    diagonal = torch.eye(points.shape[-2], dtype=torch.bool, device=points.device)
    return squared.masked_fill(diagonal, 0)
