import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 2, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    opt.zero_grad()
    model(torch.randn(4, 3)).square().mean().backward()
    opt.step()
    with torch.no_grad():
        model.weight.mul_(model.weight.abs() > (10 if step == 4 else 0))
        model.weight.div_(model.weight.norm(dim=1, keepdim=True))  # origin: optimizer div, step 4
