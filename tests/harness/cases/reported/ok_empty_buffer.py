# Model-written, after https://github.com/pytorch/pytorch/issues/109802
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
cell, head = nn.GRUCell(3, 8), nn.Linear(8, 3)
opt = torch.optim.Adam([*cell.parameters(), *head.parameters()], lr=1e-2)

for step in range(15):
    x = torch.randn(5, 4, 3)
    states = torch.empty(5, 4, 8)
    h = torch.zeros(4, 8)
    for t in range(5):
        h = cell(x[t], h)
        states[t] = h
    loss = F.mse_loss(head(states), x)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
