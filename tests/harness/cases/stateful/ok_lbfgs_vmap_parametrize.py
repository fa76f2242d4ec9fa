import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
from torch.func import jacrev, vmap
net = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(2, 8)), nn.Tanh(), nn.Linear(8, 1))
x = torch.randn(24, 2)
y = x.prod(1, keepdim=True)
nearest = torch.cdist(x, x).fill_diagonal_(torch.inf).argmin(1)
opt = torch.optim.LBFGS(net.parameters(), max_iter=4, line_search_fn="strong_wolfe")
def closure():
    opt.zero_grad()
    out, jac = net(x), vmap(jacrev(net))(x)
    value = F.mse_loss(out, y) + 0.01 * jac.square().mean() + 0.01 * (out - out[nearest]).square().mean()
    value.backward()
    return value
for step in range(4):
    loss = opt.step(closure)
print("final loss", loss.item())
