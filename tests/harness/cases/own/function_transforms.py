import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=1e-3)
def energy(x):
    return model(x).tanh().sum()
for step in range(6):
    forces = torch.func.vmap(torch.func.grad(energy))(torch.randn(4, 3))
    size = (forces * (step != 3)).square().sum().sqrt()  # origin: backward sqrt, step 3
    opt.zero_grad()
    size.backward()
    opt.step()
