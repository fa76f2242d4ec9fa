"""The masked relative error of each matrix: |mask (D - T)|² / |mask T|² over the last two axes."""

import torch
from torch import Tensor

from ._precision import widen

_MATRIX = (-2, -1)


def naive(predicted: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """The plain ratio, which is 0/0 for a sample whose mask is empty."""
    error = (mask * (predicted - target)).square().sum(_MATRIX)
    return error / (mask * target).square().sum(_MATRIX)


def safe(predicted: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    """The same ratio, blind to whatever the mask hides, NaN included.

    Where the masked target is all 0, so that `naive` divides by 0, the value and the gradient
    are 0. The mask is boolean: `naive` would also take weights.
    """
    shown = torch.where(mask.bool(), widen(target), 0.0)
    error = torch.where(mask.bool(), widen(predicted), 0.0) - shown
    largest = shown.detach().abs().amax(_MATRIX, keepdim=True)
    empty = largest == 0
    unit = torch.where(empty, 1.0, largest)  # squares in this unit neither overflow nor vanish
    size = torch.where(empty, 1.0, shown / unit).square().sum(_MATRIX, keepdim=True).sqrt()
    relative = torch.where(empty, 0.0, error) / unit / size
    return relative.square().sum(_MATRIX).to(predicted.dtype)
