import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(4, 1)
opt = torch.optim.Adam(model.parameters())
memory = torch.zeros(20, 4)
for step in range(12):
    seen = torch.rand(4) * (step != 2)
    memory[step] = seen / seen.sum()  # origin: data div, step 7
    loss = model(memory[max(step - 5, 0)]).square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
