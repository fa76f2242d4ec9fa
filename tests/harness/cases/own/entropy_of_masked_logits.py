import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    illegal = torch.arange(4) >= (3 if step == 2 else 4)
    log_p = torch.where(illegal, -torch.inf, model(torch.randn(4, 3))).log_softmax(-1)
    loss = (log_p.exp() * log_p).sum()  # origin: forward mul, step 2
    opt.zero_grad()
    loss.backward()
    opt.step()
