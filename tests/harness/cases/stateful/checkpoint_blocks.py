import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
from torch.utils.checkpoint import checkpoint
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.drop = nn.Linear(8, 8), nn.Dropout(0.1)
    def forward(self, x, mask):
        h = self.drop(self.fc(x)) * mask
        energy = h.square().mean((1, 2), keepdim=True)
        return x + h / (energy.sqrt() + 1e-6)  # origin: backward sqrt, step 4
stem, blocks = nn.Linear(3, 8), nn.ModuleList(Block() for _ in range(3))
opt = torch.optim.AdamW([*stem.parameters(), *blocks.parameters()], 1e-3)
for lengths in torch.arange(19, -9, -1).clamp(min=0).view(7, 4):
    mask = (torch.arange(20) < lengths[:, None]).float()[..., None]
    h = stem(torch.randn(4, 20, 3))
    for blk in blocks:
        h = checkpoint(blk, h, mask, use_reentrant=True)
    loss = h.square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
