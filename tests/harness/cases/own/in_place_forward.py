import torch
from torch import nn

torch.manual_seed(0)
counts = torch.ones(8, 4, 1)
counts[3, 1] = 0
model = nn.Linear(3, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    h = model(torch.randn(4, 3))
    column = h.t()[0]
    column /= counts[step, :, 0]  # origin: forward div, step 3
    opt.zero_grad()
    h.mean().backward()
    opt.step()
