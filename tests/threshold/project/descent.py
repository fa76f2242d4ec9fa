"""Gradient descent on a parabola, whose thresholds can be calculated."""

import torch
from torch import nn


class Parabola(nn.Module):
    """The loss is c w² / 2, so a step multiplies w by 1 - lr c.

    The seed draws log c from a normal distribution around log `curvature`.
    """

    def __init__(self, curvature, spread):
        super().__init__()
        self.curvature = curvature * torch.randn(()).mul(spread).exp().item()
        self.w = nn.Parameter(torch.ones(()))

    def batches(self, generator):
        yield torch.ones(())

    def forward(self, batch):
        return (self.curvature / 2 * self.w) * self.w

    def score(self):
        return -self.w.abs().item()
