import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
class SSM(nn.Module):
    def __init__(self, d):
        super().__init__()
        dt = torch.linspace(0.001, 0.1, d)
        self.dt_bias = nn.Parameter(torch.log(1 - torch.exp(dt)))  # origin: data log, step 0
        self.inp, self.out = nn.Linear(3, d), nn.Linear(d, 1)
    def forward(self, x):
        dt, h = F.softplus(self.dt_bias), 0
        for u in self.inp(x).unbind(1):
            h = torch.exp(-dt) * h + dt * u
        return self.out(h)
import copy
net = copy.deepcopy(SSM(8)).double()
opt = torch.optim.Adam(net.parameters())
for step in range(5):
    x = torch.randn(8, 6, 3, dtype=torch.float64)
    loss = F.mse_loss(net(x), x[:, 0, :1])
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
