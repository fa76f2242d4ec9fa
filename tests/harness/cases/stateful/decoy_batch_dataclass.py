import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
from dataclasses import dataclass
@dataclass
class Batch:
    price: torch.Tensor
    qty: torch.Tensor
    revenue: torch.Tensor
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 1)
    def forward(self, b):
        b.price = torch.log(b.price)
        unit = b.revenue / b.qty  # origin: forward div, step 5
        return F.smooth_l1_loss(self.fc(b.price), unit)
net = Net()
opt = torch.optim.SGD(net.parameters(), 0.01)
stock = torch.arange(87, -41, -1).abs().float().view(8, 16, 1)
for qty in stock:
    loss = net(Batch(torch.rand(16, 4) + 0.1, qty, torch.rand(16, 1) + 1))
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
