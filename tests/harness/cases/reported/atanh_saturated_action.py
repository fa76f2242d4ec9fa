# Model-written, after https://github.com/rlworkgroup/garage/pull/2129
import torch
from torch import nn

torch.manual_seed(0)
obs = torch.randn(15, 16, 5)
expert = torch.rand(15, 16, 2) * 1.6 - 0.8
expert[6, 3, 0] = 1.3
actor = nn.Linear(5, 2)
log_std = nn.Parameter(torch.zeros(2))
opt = torch.optim.Adam([log_std, *actor.parameters()], lr=1e-2)

for step in range(15):
    action = expert[step].clamp(-1, 1)
    raw = torch.atanh(action)  # origin: forward atanh, step 6
    z = (raw - actor(obs[step])) / log_std.exp()
    logp = -0.5 * z.square() - log_std - torch.log(1 - action.square() + 1e-6)
    loss = -logp.sum(1).mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
