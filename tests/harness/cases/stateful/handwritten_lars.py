import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 12), nn.Tanh(), nn.Linear(12, 2))
for step in range(9):
    x = torch.randn(16, 6)
    out = net(x)
    loss = F.relu(3.0 - out[:, 0] * x[:, 0].sign()).mean()
    net.zero_grad(); loss.backward()
    for p in net.parameters():
        trust = p.data.norm() / p.grad.norm()  # origin: optimizer div, step 4
        p.data = p.data - 0.01 * trust * p.grad
print("final loss", loss.item())
