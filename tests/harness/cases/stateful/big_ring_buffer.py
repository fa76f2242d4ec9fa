import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
bank = torch.zeros(100_000, 64)
net = nn.Linear(64, 1)
opt = torch.optim.SGD(net.parameters(), 0.01)
for step in range(12):
    obs = torch.rand(32, 64)
    obs[:, 7] = torch.linspace(0, 1, 32).mul(max(0, 4 - step)).round()
    centred = obs - obs.mean(0)
    torch.div(centred, obs.std(0), out=bank[step * 32:(step + 1) * 32])  # origin: data div, step 6
    if step < 2:
        x = centred
    else:
        x = bank[(step - 2) * 32:(step - 1) * 32]
    loss = (net(x) - 1).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
