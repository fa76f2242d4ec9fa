import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
import numpy as np
rng = np.random.default_rng(3)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(6, 3)
    def forward(self, batch):
        x = torch.sqrt(torch.from_numpy(batch["counts"]))
        batch["counts"] -= batch["counts"].mean(0)
        keep = torch.from_numpy(rng.random(3) > 0.45).float()
        heads = self.fc(x)
        return (heads * keep).sum(1) / keep.sum()  # origin: forward div, step 2
net = Net()
opt = torch.optim.Adam(net.parameters(), 1e-2)
for step in range(40):
    batch = {"counts": rng.poisson(4, (16, 6)).astype("float32")}
    loss = (net(batch) - 1).square().mean()
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
