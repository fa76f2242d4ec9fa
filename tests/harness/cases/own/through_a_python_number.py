import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    rewards = torch.randn(4 if step != 6 else 1)
    spread = rewards.var().item()  # origin: forward var, step 6
    opt.zero_grad()
    (model(torch.randn(4, 3)).mean() / spread).backward()
    opt.step()
