import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(8, 16), nn.Linear(16, 1)
        self.calls = 0
    def forward(self, x):
        noise = torch.sqrt(torch.tensor(1.0) - self.calls / 8)
        self.calls += 1
        h = torch.tanh(self.a(x))
        h = h + 0.1 * noise * torch.randn_like(h)
        return self.b(h) / (2 * noise)  # origin: forward div, step 8
net = Net()
opt = torch.optim.Adam(net.parameters(), 1e-2)
for step in range(12):
    x = torch.randn(32, 8)
    loss = F.mse_loss(net(x), x[:, :1])
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
