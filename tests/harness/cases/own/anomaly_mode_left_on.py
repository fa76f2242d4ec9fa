import torch
from torch import nn

torch.manual_seed(0)
torch.autograd.set_detect_anomaly(True)
model = nn.Linear(3, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(6):
    size = model(torch.randn(4, 3) * (step != 3)).square().sum().sqrt()  # origin: backward sqrt, step 3
    opt.zero_grad()
    size.backward()
    opt.step()
