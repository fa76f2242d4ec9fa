import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1, bias=False)
for step in range(4):
    model.zero_grad()
    model(torch.randn(4, 3) * (step != 3)).square().mean().backward()
    for p in model.parameters():
        p.data -= 0.1 * p.grad / p.grad.abs()  # origin: optimizer div, step 3
