import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
STATE = {"prior": torch.ones(4) / 4}
net = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4))
opt = torch.optim.AdamW(net.parameters(), 1e-2)
def criterion(logits, y):
    entropy = -(STATE["prior"] * STATE["prior"].log()).sum()
    adjusted = logits / entropy
    counts = torch.bincount(y, minlength=4).float()
    STATE["prior"] = counts / counts.sum()
    each = F.cross_entropy(adjusted, y, reduction="none")
    sums = torch.zeros(4).index_add(0, y, each)
    return (sums / counts).mean()  # origin: forward div, step 6
labels = torch.cat([torch.arange(96) % 4, torch.arange(48) % 3])
for y in labels.split(16):
    loss = criterion(net(torch.randn(16, 6) + y[:, None]), y)
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
