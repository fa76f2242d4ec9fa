# Model-written, after https://github.com/chemprop/chemprop/pull/1303
import torch
from torch import nn

torch.manual_seed(0)
x = torch.randn(20, 16, 6)
y = x[..., :3] * 2
measured = torch.rand(20, 16, 3) > 0.3
y[~measured] = float("nan")
model = nn.Linear(6, 3)
opt = torch.optim.Adam(model.parameters(), lr=0.05)
history = []

for step in range(20):
    pred = model(x[step])
    history.append((pred.detach() - y[step]).abs().nanmean().item())
    errors = (pred - y[step].nan_to_num()).square()
    loss = errors[measured[step]].mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
