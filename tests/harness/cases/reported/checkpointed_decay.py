# Model-written, after https://github.com/huggingface/transformers/pull/48455
import torch
from torch import nn
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

torch.manual_seed(0)
class DecayMixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.rate, self.value = nn.Linear(4, 1), nn.Linear(4, 4)

    def forward(self, x):
        total = -(1 + F.softplus(self.rate(x))).cumsum(0)
        weights = torch.exp(total - total.T)  # origin: backward exp, step 10
        return weights.tril() @ self.value(x)


mixer, head = DecayMixer(), nn.Linear(4, 4)
opt = torch.optim.Adam([*mixer.parameters(), *head.parameters()], lr=1e-3)

for step in range(15):
    x = torch.randn([12, 24, 96][step // 5], 4)
    mixed = checkpoint(mixer, x, use_reentrant=False)
    loss = F.mse_loss(head(mixed)[:-1], x[1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
