import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
sn = nn.utils.spectral_norm
G = nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 2))
D = nn.Sequential(sn(nn.Linear(2, 16)), nn.LeakyReLU(0.2), sn(nn.Linear(16, 1)))
og, od = torch.optim.Adam(G.parameters(), 1e-3), torch.optim.Adam(D.parameters(), 1e-3)
gen = torch.Generator().manual_seed(1)
for step in range(8):
    fake = G(torch.randn(16, 4, generator=gen))
    D.requires_grad_(True).train()
    d_loss = F.softplus(D(fake.detach())).mean() + F.softplus(-D(torch.randn(16, 2) + 3)).mean()
    od.zero_grad(); d_loss.backward(); od.step()
    D.requires_grad_(False).eval()
    loss = F.softplus(-D(fake)).mean()
    if step % 4 == 3:
        sq = (fake[:, None] - fake[None]).square().sum(-1)
        loss = loss - 0.1 * (sq ** 0.5).mean()  # origin: backward pow, step 7
    og.zero_grad(); loss.backward(); og.step()
print("final loss", loss.item())
