import torch
from torch import nn

torch.manual_seed(0)
x = torch.rand(8, 4, 3) + 1
x[5, 2] = 0
model = nn.Linear(3, 6, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    h = model(x[step]).square()
    h[:, :2].sqrt_()  # origin: backward sqrt, step 5
    opt.zero_grad()
    h.sum().backward()
    opt.step()
