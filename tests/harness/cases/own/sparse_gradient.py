import torch
from torch import nn

torch.manual_seed(0)
table = nn.Embedding(8, 3, sparse=True)
with torch.no_grad():
    table.weight[5] = 0
opt = torch.optim.SGD(table.parameters(), lr=0.01)
for step in range(8):
    opt.zero_grad()
    table(torch.tensor([step])).square().sum().sqrt().backward()  # origin: backward sqrt, step 5
    opt.step()
