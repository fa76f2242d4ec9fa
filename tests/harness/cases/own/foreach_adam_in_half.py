import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 1)).half()
opt = torch.optim.AdamW(model.parameters(), foreach=True)
x = torch.randn(4, 3).half() * torch.tensor([1, 1, 0])
for step in range(4):
    opt.zero_grad()
    model(x).float().square().mean().backward()
    opt.step()  # origin: optimizer AdamW.step, step 0
