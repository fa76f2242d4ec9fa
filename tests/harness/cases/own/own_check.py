import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    loss = model(torch.randn(4 if step < 7 else 1, 3)).std()  # origin: forward std, step 7
    if not torch.isfinite(loss):
        raise RuntimeError("training diverged")
    opt.zero_grad()
    loss.backward()
    opt.step()
