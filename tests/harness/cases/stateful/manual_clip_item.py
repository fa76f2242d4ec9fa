import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 12), nn.ReLU(), nn.Linear(12, 1))
opt = torch.optim.SGD(net.parameters(), 0.01, momentum=0.9)
history = []
for step in range(10):
    x = torch.randn(16, 6)
    loss = F.mse_loss(net(x), x[:, :1])
    opt.zero_grad(); loss.backward()
    norm = sum(p.grad.square().sum().item() for p in net.parameters()) ** 0.5
    if step % 4 == 0:
        history.clear()
    history.append(norm)
    if step >= 3:
        spread = max(history) - min(history)
        for p in net.parameters():
            p.grad.div_(spread)  # origin: optimizer div, step 4
    opt.step()
print("final loss", loss.item())
