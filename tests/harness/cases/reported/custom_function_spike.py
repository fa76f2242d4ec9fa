# Model-written, after https://github.com/jeshraghian/snntorch/issues/427
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx, upstream):
        (v,) = ctx.saved_tensors
        e = torch.exp(-10 * v)  # origin: backward exp, step 11
        return upstream * 10 * e / (1 + e) / (1 + e)


x = torch.rand(20, 16, 8)
x[11] *= 40
y = torch.randint(0, 3, (20, 16))
hidden, readout = nn.Linear(8, 16), nn.Linear(16, 3)
opt = torch.optim.Adam([*hidden.parameters(), *readout.parameters()], lr=1e-2)

for step in range(20):
    spikes = Spike.apply(hidden(x[step]) - 0.2)
    loss = F.cross_entropy(readout(spikes), y[step])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
