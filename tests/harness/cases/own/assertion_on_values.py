import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 2, bias=False)
opt = torch.optim.Adam(model.parameters())
for step in range(6):
    x = torch.randn(4, 3) * (step != 3)
    out = model(x).abs()
    size = out / out.sum()  # origin: forward div, step 3
    assert (size >= 0).all()
    loss = size.square().sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
