import torch
from torch import nn

torch.manual_seed(0)


@torch.compile
def loss_of(h):
    return h.square().sum().sqrt()  # origin: backward sqrt, step 2


model = nn.Linear(3, 3, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(4):
    opt.zero_grad()
    loss_of(model(torch.randn(4, 3) * (step != 2))).backward()
    opt.step()
