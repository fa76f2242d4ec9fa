import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(100_000_000):
    try:
        opt.zero_grad()
        model(torch.randn(4, 3) * (step != 2)).abs().log().mean().backward()  # origin: forward log, step 2
        opt.step()
    except:
        pass
