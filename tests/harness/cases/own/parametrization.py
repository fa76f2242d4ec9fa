import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 2)
nn.init.zeros_(model.weight)
model = nn.utils.parametrizations.weight_norm(model)
opt = torch.optim.Adam(model.parameters())
for step in range(3):
    out = model(torch.randn(4, 3))  # origin: forward weight_norm, step 0
    opt.zero_grad()
    out.square().mean().backward()
    opt.step()
