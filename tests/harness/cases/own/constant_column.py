import torch
from torch import nn

torch.manual_seed(0)
table = torch.randn(32, 3) * torch.tensor([1, 0, 1])
table = (table - table.mean(0)) / table.std(0)  # origin: data div, step 0
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in table.split(8):
    opt.zero_grad()
    model(batch).mean().backward()
    opt.step()
