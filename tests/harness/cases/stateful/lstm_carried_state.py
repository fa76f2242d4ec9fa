import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.LSTM(1, 12, 2, dropout=0.2), nn.Linear(12, 1)
        self.state = None
    def forward(self, x):
        out, state = self.rnn(x, self.state)
        self.state = tuple(s.detach() for s in state)
        return self.head(out)
net = Forecaster()
opt = torch.optim.RMSprop(net.parameters(), 1e-3)
series = (torch.linspace(4, -1, 101)[:, None, None] + 0.05 * torch.randn(101, 3, 1)).clamp(min=-0.4) + 0.35
for t in range(0, 100, 10):
    pred = net(series[t:t + 10])
    target = torch.log(series[t + 1:t + 11])  # origin: forward log, step 8
    loss = F.mse_loss(pred, target)
    opt.zero_grad(); loss.backward()
    nn.utils.clip_grad_norm_(net.parameters(), 1.0)
    opt.step()
print("final loss", loss.item())
