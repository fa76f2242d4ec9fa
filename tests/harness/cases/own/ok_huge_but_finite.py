import torch
from torch import nn

torch.manual_seed(0)
w = nn.Parameter(torch.ones(1000))
opt = torch.optim.SGD([w], lr=1e-30)
for step in range(3):
    opt.zero_grad()
    (w * 1e25).sum().backward()
    opt.step()
