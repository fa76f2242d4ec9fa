# Model-written, after https://github.com/pytorch/pytorch/issues/46849
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
x = torch.randn(64, 6)
y = x[:, :1] * 2
gate = nn.Parameter(torch.full((6,), 0.33))
model = nn.Linear(6, 1)
params = [gate, *model.parameters()]
opt = torch.optim.Adam(params, lr=0.05)

for step in range(25):
    sparsity = gate.sqrt().sum()  # origin: backward sqrt, step 7
    loss = F.mse_loss(model(x * gate), y) + 0.2 * sparsity
    opt.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(params, 1.0)
    opt.step()
    with torch.no_grad():
        gate.clamp_(0.0, 1.0)
print("final loss", loss.item())
