import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
import copy
import io
import pickle
import torch.fx
class Attn(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Linear(8, 8)
        self.register_buffer("bias", torch.full((5, 5), -torch.inf).triu(1))
    def forward(self, x):
        return (self.q(x) @ x.transpose(1, 2) + self.bias).softmax(-1) @ x
net = torch.fx.symbolic_trace(Attn())
opt = torch.optim.Adam(net.parameters())
for step in range(6):
    x = torch.randn(4, 5, 8)
    loss = F.mse_loss(net(x), x)
    opt.zero_grad(); loss.backward(); opt.step()
    if step % 3 == 2:
        clone = pickle.loads(pickle.dumps(copy.deepcopy(net)))
        traced = torch.jit.trace(clone, x)
        torch.jit.save(traced, io.BytesIO())
        assert torch.allclose(traced(x), net(x), atol=1e-5)
print("final loss", loss.item())
