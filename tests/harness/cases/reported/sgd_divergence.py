# Model-written, after https://github.com/pytorch/pytorch/issues/23142
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
area = torch.rand(64, 1) * 150 + 30
price = 3 * area + 10 * torch.randn(64, 1)
model = nn.Linear(1, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(30):
    pred = model(area)
    loss = F.mse_loss(pred, price)  # origin: forward mse_loss, step 7
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
