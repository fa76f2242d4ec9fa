import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 4)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(8):
    bias = torch.ones(4, 4).tril().log()
    gain = (model(torch.randn(4, 3)) + (200 if step == 5 else 0)).exp()  # origin: forward exp, step 5
    opt.zero_grad()
    (gain + bias).softmax(-1)[:, 0].mean().backward()
    opt.step()
