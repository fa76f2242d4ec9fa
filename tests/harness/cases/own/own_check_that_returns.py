import math
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 2, bias=False)
opt = torch.optim.Adam(model.parameters())
def epoch():
    for step in range(6):
        loss = model(torch.randn(4, 3) * (step != 3)).abs().sum().log()  # origin: forward log, step 3
        value = loss.item()
        if math.isinf(value):
            return
        opt.zero_grad()
        loss.backward()
        opt.step()
epoch()
