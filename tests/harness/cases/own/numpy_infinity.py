import torch
from torch import nn

torch.manual_seed(0)
import numpy as np

power = np.ones((8, 4, 3), dtype=np.float32)
power[6, 1] = 0
with np.errstate(divide="ignore"):
    decibels = np.log10(power * 2)  # origin: data np.log10, step 6
model = nn.Linear(3, 2)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    x = torch.from_numpy(decibels[step])
    opt.zero_grad()
    model(x).mean().backward()
    opt.step()
