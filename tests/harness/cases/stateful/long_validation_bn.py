import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
net = nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.ReLU(), nn.Dropout(0.1), nn.Linear(12, 3))
opt = torch.optim.Adam(net.parameters(), 1e-2)
val = torch.randn(900, 4, 6)
threshold = 0.0
for epoch in range(3):
    net.train()
    for i in range(3):
        logits = net(torch.randn(16, 6))
        conf, pseudo = logits.detach().softmax(1).max(1)
        pseudo[conf < threshold] = -100
        loss = F.cross_entropy(logits, pseudo)  # origin: forward cross_entropy, step 6
        opt.zero_grad(); loss.backward(); opt.step()
    net.eval()
    with torch.no_grad():
        score = sum(net(v).softmax(1).amax(1).mean().item() for v in val) / len(val)
    threshold += score + 0.02
print("final loss", loss.item())
