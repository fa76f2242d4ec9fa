"""Semi-supervised learning by entropy minimisation. Try `explain` and `fix` on it."""

import torch
from torch import nn

torch.manual_seed(0)
x, unlabelled = torch.randn(64, 20), torch.randn(512, 20)
y = x[:, :4].argmax(1)
model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 4))
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)

for _ in range(300):
    p = model(unlabelled).softmax(dim=1)
    entropy = -(p * torch.log(p)).sum(dim=1).mean()
    loss = nn.functional.cross_entropy(model(x), y) + entropy
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
