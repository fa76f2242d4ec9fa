"""The model and data of the jobs under test. Each `# fault:` marks an origin."""

import torch
from torch import nn

RANK, STEP = 1, 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 6), nn.Linear(6, 3)

    def forward(self, x, counts, keep):
        hidden = self.up(x).tanh()
        hidden = hidden / counts  # fault: forward div
        size = (hidden * keep).square().sum(1, keepdim=True).sqrt()  # fault: backward sqrt
        return self.down(hidden * size)


def batch(step, rank, fault):
    x = torch.randn(5, 4, generator=torch.Generator().manual_seed(100 * step + rank))
    quirks = {name: torch.ones(5, 1) for name in ("data", "forward", "backward")}
    if (rank, step) == (RANK, STEP) and fault in quirks:
        quirks[fault][2] = 0
    x = x / quirks["data"]  # fault: data div
    return x, quirks["forward"], quirks["backward"]
