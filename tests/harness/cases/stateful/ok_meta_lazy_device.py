import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
with torch.device("meta"):
    body = nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12))
    assert body(torch.empty(2, 6)).shape == (2, 12)
body.to_empty(device="cpu")
for m in body:
    m.reset_parameters()
net = nn.Sequential(body, nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(1))
net(torch.randn(4, 6))
opt = torch.optim.SGD(net.parameters(), 0.01)
torch.set_default_device("cpu")
best = torch.tensor(torch.inf)
for step in range(6):
    with torch.device("cpu"):
        x = torch.randn(16, 6)
        loss = F.mse_loss(net(x), x[:, :1])
        opt.zero_grad(); loss.backward()
    opt.step()
    best = torch.minimum(best, loss.detach())
torch.set_default_device(None)
print("final loss", loss.item())
