import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(6):
    loss = model(torch.randn(4, 3) * (step != 3)).square().sum().log()  # origin: forward log, step 3
    if not torch.isfinite(loss):
        print("diverged")
        break
    opt.zero_grad()
    loss.backward()
    opt.step()
