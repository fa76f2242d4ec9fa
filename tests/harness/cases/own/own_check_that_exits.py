import math
import sys

import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    loss = model(torch.randn(4 if step < 5 else 1, 3)).std()  # origin: forward std, step 5
    if not math.isfinite(loss.item()):
        print(f"Loss is {loss.item()}, stopping training")
        sys.exit()
    opt.zero_grad()
    loss.backward()
    opt.step()
