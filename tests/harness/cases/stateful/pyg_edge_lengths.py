import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import MessagePassing
class Conv(MessagePassing):
    def __init__(self):
        super().__init__(aggr="mean")
        self.lin = nn.Linear(5, 4)
    def forward(self, x, pos, edge_index):
        return self.propagate(edge_index, x=x, pos=pos)
    def message(self, x_j, pos_i, pos_j):
        d = (pos_i - pos_j).square().sum(-1, keepdim=True).sqrt()  # origin: backward sqrt, step 3
        return self.lin(torch.cat([x_j, d], 1))
def ring(n):
    i = torch.arange(n)
    return Data(x=torch.randn(n, 4), pos=torch.randn(n, 3), edge_index=torch.stack([i, (i + 1) % n]))
move, conv = nn.Linear(4, 3), Conv()
opt = torch.optim.Adam([*move.parameters(), *conv.parameters()], 1e-2)
for data in DataLoader([ring(n) for n in (5, 6, 4, 7, 3, 5, 6, 1, 4, 5)], batch_size=2):
    data.pos = data.pos + move(data.x)
    data.x = conv(data.x, data.pos, data.edge_index)
    loss = (data.x - 1).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
