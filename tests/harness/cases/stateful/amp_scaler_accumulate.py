import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
opt = torch.optim.SGD(net.parameters(), 1e-3)
scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
for i in range(12):
    x = torch.randn(8, 8) * 3 ** i
    with torch.autocast("cpu", dtype=torch.float16):
        z = net(x.clamp(-2e4, 2e4))
        gram = z @ z.t()  # origin: forward matmul, step 6
        sim = gram.float() / (1 + x.square().mean())
        loss = F.cross_entropy(sim, torch.arange(8)) / 4
    scaler.scale(loss).backward()
    if i % 4 == 3:
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        scaler.step(opt); scaler.update(); opt.zero_grad()
print("final loss", loss.item())
