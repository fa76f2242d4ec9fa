import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
from torch.distributions import Normal
class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.mu, self.v = nn.Linear(4, 8), nn.Linear(8, 2), nn.Linear(8, 1)
    def forward(self, s, std):
        h = torch.tanh(self.body(s))
        self.value = self.v(h)
        return Normal(self.mu(h), std, validate_args=False)
pi = Policy()
opt = torch.optim.Adam(pi.parameters(), 1e-3)
for step in range(10):
    s = torch.randn(16, 4)
    dist = pi(s, 1.0 + 0.5 * step)
    u = dist.rsample()
    a = torch.tanh(u)
    jac = torch.log(1 - a * a)  # origin: forward log, step 13
    loss = (dist.log_prob(u) - jac).sum(1).mean()
    opt.zero_grad()
    F.mse_loss(pi.value, s[:, :1]).backward(retain_graph=True)
    loss.backward()
    opt.step()
print("final loss", loss.item())
