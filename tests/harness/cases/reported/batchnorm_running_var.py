# Model-written, after https://github.com/pytorch/pytorch/issues/96798
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(15, 16, 4)
x[9] *= 5000
y = torch.randint(0, 3, (15, 16))
stem, norm, head = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
model = nn.ModuleList([stem, norm, head]).half()
opt = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(15):
    h = stem(x[step].half())
    h = norm(h)  # origin: forward batch_norm, step 9
    logits = head(h.relu())
    loss = F.cross_entropy(logits.float(), y[step])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
