# Model-written, after https://github.com/Lightning-AI/pytorch-lightning/issues/9799
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(30, 16, 6)
y = 8 * x[..., :1]
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 1))
opt = torch.optim.SGD(model.parameters(), lr=0.02)
scaler = torch.amp.GradScaler("cpu")

for step in range(30):
    with torch.autocast("cpu", dtype=torch.float16):
        pred = model(x[step])
        loss = F.mse_loss(pred.float(), y[step])
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
print("final loss", loss.item())
