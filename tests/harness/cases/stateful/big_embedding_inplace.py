import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
emb = nn.Embedding(90_000, 64, padding_idx=0, sparse=True)
head = nn.Linear(64, 2)
opts = [torch.optim.SGD(emb.parameters(), 0.1), torch.optim.Adam(head.parameters(), 1e-2)]
for step in range(8):
    ids = torch.randint(1, 90_000, (8, 6))
    lengths = (torch.arange(8) + 5 - step).clamp(0, 6)
    ids.masked_fill_(torch.arange(6) >= lengths[:, None], 0)
    h = emb(ids).sum(1)
    content = h[:, :48]
    content /= lengths.view(-1, 1)  # origin: forward div, step 5
    loss = F.cross_entropy(head(h), ids[:, 0] % 2)
    for o in opts: o.zero_grad()
    loss.backward()
    for o in opts: o.step()
print("final loss", loss.item())
