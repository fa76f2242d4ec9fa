import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
critic = nn.Sequential(nn.Linear(4, 10), nn.ReLU(), nn.Dropout(0.5), nn.Linear(10, 1))
opt = torch.optim.Adam(critic.parameters(), 1e-3)
for step in range(40):
    real, fake = torch.randn(4, 4) + 1, torch.randn(4, 4)
    mix = torch.lerp(real, fake, torch.rand(4, 1)).requires_grad_()
    g, = torch.autograd.grad(critic(mix).sum(), mix, create_graph=True)
    sq = g.square().sum(1)
    slope = torch.sqrt(sq)  # origin: backward sqrt, step 0
    loss = critic(fake).mean() - critic(real).mean() + 10 * (slope - 1).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
