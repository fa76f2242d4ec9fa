import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(2, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    x = (torch.rand(4, 2) * (step != 6)).requires_grad_()
    energy = model(x).abs() ** 1.5  # origin: backward pow, step 6
    (force,) = torch.autograd.grad(energy.sum(), x, create_graph=True)
    opt.zero_grad()
    (force - 1).square().mean().backward()
    opt.step()
