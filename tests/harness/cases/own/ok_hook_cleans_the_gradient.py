import torch
from torch import nn

torch.manual_seed(0)
gate = nn.Parameter(torch.zeros(3))
gate.register_hook(lambda grad: grad.nan_to_num(0, 0, 0))
opt = torch.optim.SGD([gate], lr=0.1)
for step in range(4):
    opt.zero_grad()
    gate.sqrt().sum().backward()
    opt.step()
