# Model-written, after https://discuss.pytorch.org/t/adam-half-precision-nans/1765
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(10, 16, 6).half()
x[..., 5] = 0
y = torch.randint(0, 3, (10, 16))
model = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 3)).half()
opt = torch.optim.Adam(model.parameters(), lr=1e-3)

for step in range(10):
    logits = model(x[step])
    loss = F.cross_entropy(logits.float(), y[step])
    opt.zero_grad()
    loss.backward()
    opt.step()  # origin: optimizer Adam.step, step 0
print("final loss", loss.item())
