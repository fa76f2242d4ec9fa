import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
class VQ(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(24, 4))
        self.register_buffer("size", torch.ones(24))
        self.register_buffer("total", self.codes.clone())
        self.seen = 0
    def forward(self, z):
        idx = torch.cdist(z.detach(), self.codes).argmin(1)
        q = self.codes[idx]
        hot = F.one_hot(idx, 24).float()
        self.seen += 1
        decay = 0.0 if self.seen % 6 == 0 else 0.9
        self.size.mul_(decay).add_(hot.sum(0), alpha=1 - decay)
        self.total.mul_(decay).add_(hot.t() @ z.detach(), alpha=1 - decay)
        self.codes.data = self.total / self.size[:, None]  # origin: forward div, step 5
        self.commit = F.mse_loss(z, q)
        return z + (q - z).detach()
net = nn.Sequential(nn.Linear(8, 4), VQ(), nn.Linear(4, 8))
opt = torch.optim.Adam(net.parameters(), 1e-2)
for step in range(10):
    x = torch.randn(16, 8)
    loss = F.mse_loss(net(x), x) + 0.25 * net[1].commit
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
