import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
opt = torch.optim.Adam(model.parameters())
for step in range(12):
    keep = torch.arange(4) < (0 if step == 9 else 2)
    loss = model(torch.randn(4, 3))[keep].mean()  # origin: forward mean, step 9
    (loss / 4).backward()
    if step % 4 == 3:
        opt.step()
        opt.zero_grad()
