# Model-written, after https://github.com/pytorch/pytorch/issues/2534
import torch
from torch import nn

torch.manual_seed(0)
real = torch.randn(20, 16, 4) + 1
fake = torch.randn(20, 16, 4) - 1
real[8, 2] = fake[8, 2] = 0.0
critic = nn.Sequential(nn.Linear(4, 32, bias=False), nn.ReLU(), nn.Linear(32, 1))
opt = torch.optim.Adam(critic.parameters(), lr=1e-3)

for step in range(20):
    t = torch.rand(16, 1)
    mixed = (t * real[step] + (1 - t) * fake[step]).requires_grad_()
    (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
    energy = (slope * slope).sum(1)
    steepness = energy.sqrt()  # origin: backward sqrt, step 8
    penalty = (steepness - 1).square().mean()
    loss = critic(fake[step]).mean() - critic(real[step]).mean() + 10 * penalty
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
