import torch
from torch import nn

torch.manual_seed(0)
frequencies = torch.tensor([5.0, 0.0, -1.0])
model = nn.Linear(3, 3)
with torch.no_grad():
    model.bias.copy_(frequencies.log())  # origin: data log, step 0
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(3):
    opt.zero_grad()
    model(torch.randn(4, 3)).square().mean().backward()
    opt.step()
