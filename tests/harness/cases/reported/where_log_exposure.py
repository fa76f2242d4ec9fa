# Model-written, after https://github.com/pytorch/pytorch/issues/108618
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(20, 16, 5)
exposure = torch.rand(20, 16) + 0.5
exposure[7, 3] = 0.0
claims = torch.poisson(exposure * 2)
model = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 1))
opt = torch.optim.Adam(model.parameters(), lr=1e-2)

for step in range(20):
    rate = F.softplus(model(x[step])).squeeze(1) * exposure[step]
    log_rate = torch.log(rate)  # origin: backward log, step 7
    nll = rate - claims[step] * log_rate
    loss = torch.where(exposure[step] > 0, nll, 0.0).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
