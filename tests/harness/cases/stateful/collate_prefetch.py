import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
from torch.utils.data import DataLoader
class Pack:
    def __init__(self, items):
        self.x = nn.utils.rnn.pad_sequence([x for x, _ in items], batch_first=True)
        rates = torch.tensor([r for _, r in items])
        self.y = torch.logit(rates)  # origin: data logit, step 6
    def to(self, device):
        self.x, self.y = self.x.to(device), self.y.to(device)
        return self
def prefetch(loader):
    it = iter(loader)
    current = next(it)
    for upcoming in it:
        yield current.to("cpu")
        current = upcoming
    yield current
data = [(torch.randn(3 + i % 4, 5), (i % 26 + 1) / 26) for i in range(40)]
rnn, head = nn.GRU(5, 8, batch_first=True), nn.Linear(8, 1)
opt = torch.optim.Adam([*rnn.parameters(), *head.parameters()])
for b in prefetch(DataLoader(data, 4, collate_fn=Pack)):
    loss = F.mse_loss(head(rnn(b.x)[1][0]).squeeze(1), b.y)
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
