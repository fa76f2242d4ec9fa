import torch
from torch import nn

torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint

inner = nn.Linear(3, 3, bias=False)


def block(x):
    return inner(x).square().sum(1).sqrt()  # origin: backward sqrt, step 4


opt = torch.optim.Adam(inner.parameters())
for step in range(8):
    x = torch.randn(4, 3) * (step != 4)
    opt.zero_grad()
    checkpoint(block, x.requires_grad_(), use_reentrant=True).mean().backward()
    opt.step()
