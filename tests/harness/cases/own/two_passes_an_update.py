import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    x = torch.randn(4, 3) * (step != 2)
    model(x).square().mean().backward()
    with torch.no_grad():
        push = 0.05 * model.weight.grad / model.weight.grad.norm()  # origin: optimizer div, step 4
        model.weight.add_(push)
    opt.zero_grad()
    model(x).square().mean().backward()
    with torch.no_grad():
        model.weight.sub_(push)
    opt.step()
    opt.zero_grad()
