# Model-written, after https://github.com/pytorch/pytorch/issues/32137
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
words = torch.randint(1, 40, (15, 8, 5))
words[4, 6] = 0
y = torch.randint(0, 3, (15, 8))
embed, head = nn.Embedding(40, 8, padding_idx=0), nn.Linear(8, 3)
model = nn.ModuleList([embed, head]).half()
opt = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(15):
    sentence = embed(words[step]).sum(1)
    unit = F.normalize(sentence, dim=1)  # origin: forward normalize, step 4
    loss = F.cross_entropy(head(unit).float(), y[step])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
