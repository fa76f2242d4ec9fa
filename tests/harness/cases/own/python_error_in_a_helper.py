import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 2, bias=False)
opt = torch.optim.Adam(model.parameters())
def bar(value):
    return "#" * int(value * 10)
for step in range(6):
    x = torch.randn(4, 3) * (step != 3)
    out = model(x)
    loss = out.sum() / out.abs().sum()  # origin: forward div, step 3
    print(bar(loss.item()))
    opt.zero_grad()
    loss.backward()
    opt.step()
