import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(8, 8)
opt = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in range(8):
    with torch.autocast("cpu", dtype=torch.float16):
        q = model(torch.randn(4, 8) * (1000 if step == 5 else 1))
        scores = q @ q.T  # origin: forward matmul, step 5
        loss = scores.float().softmax(-1)[:, 0].mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
