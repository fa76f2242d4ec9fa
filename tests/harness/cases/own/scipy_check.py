import torch
from torch import nn

torch.manual_seed(0)
from scipy.optimize import linear_sum_assignment
model = nn.Linear(3, 2, bias=False)
opt = torch.optim.Adam(model.parameters())
for step in range(6):
    x = torch.randn(4, 3) * (step != 3)
    out = model(x)
    cost = out / out.abs().sum()  # origin: forward div, step 3
    rows, cols = linear_sum_assignment(cost.detach().numpy())
    loss = cost[rows, cols].sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
