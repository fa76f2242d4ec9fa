import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 2, bias=False)
opt = torch.optim.Adam(model.parameters())
table = nn.Embedding(11, 2)
for step in range(6):
    x = torch.randn(4, 3) * (step != 3)
    out = model(x).abs()
    p = out / out.sum()  # origin: forward div, step 3
    loss = table((p * 10).long()).sum() + p.square().sum()
    opt.zero_grad()
    loss.backward()
    opt.step()
