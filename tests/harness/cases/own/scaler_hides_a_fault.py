import torch
from torch import nn

torch.manual_seed(0)
model = nn.Linear(3, 3, bias=False)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")
for step in range(40):
    with torch.autocast("cpu", dtype=torch.float16):
        h = model(torch.randn(4, 3) * torch.arange(4)[:, None])
    loss = h.float().square().sum(1).sqrt().mean()  # origin: backward sqrt, step 16
    opt.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(opt)
    scaler.update()
