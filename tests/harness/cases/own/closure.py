import torch
from torch import nn

torch.manual_seed(0)
w = nn.Parameter(torch.ones(2))
opt = torch.optim.LBFGS([w], max_iter=1)
for step in range(5):

    def closure():
        opt.zero_grad()
        loss = (w.square().sum() * (step != 3)).log()  # origin: forward log, step 3
        loss.backward()
        return loss

    opt.step(closure)
