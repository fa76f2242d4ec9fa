# Model-written, after https://github.com/pytorch/vision/issues/2240
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
features = torch.randn(15, 6, 8)
anchors = torch.linspace(5, 95, 6)
centres = torch.tensor([20.0, 70.0, 0.0]).repeat(15, 1) + torch.rand(15, 3)
sizes = torch.rand(15, 3, 2) * 20 + 5
sizes[11, 1, 0] = 0.0
is_padding = torch.tensor([False, False, True])
head = nn.Linear(8, 2)
opt = torch.optim.SGD(head.parameters(), lr=0.05)

for step in range(15):
    cost = (anchors[:, None] - centres[step]).abs()
    cost[:, is_padding] = torch.inf
    matched = sizes[step][cost.argmin(1)]
    target = torch.log(matched / 16)  # origin: forward log, step 11
    loss = F.smooth_l1_loss(head(features[step]), target)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
