import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
class Spike(torch.autograd.Function):
    sharpness = 1.0
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        ctx.k = Spike.sharpness
        return (v > 0).float()
    @staticmethod
    def backward(ctx, g):
        v, = ctx.saved_tensors
        e = torch.exp(-ctx.k * v)  # origin: backward exp, step 6
        return g * ctx.k * e / (1 + e) / (1 + e)
a, b = nn.Linear(8, 16), nn.Linear(16, 2)
opt = torch.optim.Adam([*a.parameters(), *b.parameters()], 1e-3)
for step in range(9):
    x = torch.randn(32, 8)
    loss = F.cross_entropy(b(Spike.apply(a(x))), (x[:, 0] > 0).long())
    Spike.sharpness *= 2
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
