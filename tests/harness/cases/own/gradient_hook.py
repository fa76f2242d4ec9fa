import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1, bias=False)
model.weight.register_hook(lambda grad: grad / grad.norm())  # origin: backward div, step 3
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(6):
    opt.zero_grad()
    model(torch.randn(4, 3) * (step != 3)).square().mean().backward()
    opt.step()
