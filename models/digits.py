"""Handwritten digits, as scikit-learn ships them (E. Alpaydin and C. Kaynak, UCI repository)."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import Tensor

HELD_OUT = 360


@cache
def split() -> tuple[tuple[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """Training and held-out (images, labels). Images are (n, 1, 8, 8), from 0 to 1."""
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    held_out, training = order[:HELD_OUT], order[HELD_OUT:]
    return (images[training], labels[training]), (images[held_out], labels[held_out])
