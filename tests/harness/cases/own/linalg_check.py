import torch
from torch import nn

torch.manual_seed(0)
length = nn.Parameter(torch.tensor(1.0))
opt = torch.optim.SGD([length], lr=0.01)
for step in range(8):
    points = torch.rand(4, 1) * (step != 2)
    gaps = (points - points.T).square()
    kernel = torch.exp(-length * gaps / gaps.max())  # origin: forward div, step 2
    factor = torch.linalg.cholesky(kernel + torch.eye(4))
    opt.zero_grad()
    factor.diagonal().log().sum().backward()
    opt.step()
