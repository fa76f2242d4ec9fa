import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    hidden = torch.arange(4) >= (0 if step == 3 else 2)
    scores = model(torch.randn(4, 3)).masked_fill(hidden, -torch.inf)
    weights = scores.softmax(-1)  # origin: forward softmax, step 3
    opt.zero_grad()
    weights[:, 0].mean().backward()
    opt.step()
