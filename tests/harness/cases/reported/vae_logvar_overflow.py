# Model-written, after https://github.com/vanderschaarlab/synthcity/issues/331
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
rows = torch.randn(20, 16, 6)
rows[13, 4, 2] = 9999.0
encoder, decoder = nn.Linear(6, 8), nn.Linear(4, 6)
opt = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], lr=1e-3)

for step in range(20):
    mean, logvar = encoder(rows[step]).chunk(2, dim=1)
    variance = logvar.exp()  # origin: forward exp, step 13
    z = mean + torch.randn_like(mean) * variance.sqrt()
    recon = F.mse_loss(decoder(z), rows[step])
    kl = 0.5 * (variance + mean.square() - logvar - 1).mean()
    loss = recon + kl
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
