# Model-written, after https://discuss.pytorch.org/t/nan-gradient-for-torch-cos-torch-acos/9617
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(20, 16, 6)
x[9, 4] *= 200
wanted = torch.rand(20, 16, 2) * 2 + 0.5
model = nn.Linear(6, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.02)

for step in range(20):
    cosine = torch.tanh(model(x[step]))
    angle = torch.acos(cosine)  # origin: backward acos, step 9
    loss = F.l1_loss(angle, wanted[step])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
