import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
from torch.func import functional_call
net = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
opt = torch.optim.Adam(net.parameters(), 1e-2)
for step in range(8):
    loss = 0
    for task in range(2):
        shots = max(1, 6 - step + 1 - task)
        xs, xq = torch.randn(shots, 1), torch.randn(8, 1)
        ys = xs.sin() * (task + 1)
        scale = ys.std() + 0.1  # origin: forward std, step 5
        fast = dict(net.named_parameters())
        for _ in range(2):
            inner = F.mse_loss(functional_call(net, fast, (xs,)), ys / scale)
            grads = torch.autograd.grad(inner, list(fast.values()), create_graph=True)
            fast = {k: p - 0.01 * g for (k, p), g in zip(fast.items(), grads)}
        loss = loss + F.mse_loss(functional_call(net, fast, (xq,)), xq.sin() * (task + 1) / scale)
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
