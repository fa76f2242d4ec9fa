import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
def make_loss():
    previous = None
    def loss_fn(z, y):
        nonlocal previous
        old = previous
        drift = 0 if old is None else (z.mean(0) - old.mean(0)).square().sum()
        members = F.one_hot(y, 3).float()
        protos = members.t() @ z / members.sum(0)[:, None]  # origin: forward div, step 4
        previous = protos.detach()
        return F.cross_entropy(z @ protos.t(), y) + 0.1 * drift
    return loss_fn
loss_fn = make_loss()
enc = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Tanh())
opt = torch.optim.SGD(enc.parameters(), 0.05, momentum=0.9)
labels = torch.cat([torch.arange(48) % 3, torch.arange(36) % 2])
for y in labels.split(12):
    loss = loss_fn(enc(torch.randn(12, 5)), y)
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
