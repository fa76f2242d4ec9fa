# Model-written, after https://github.com/pytorch/pytorch/issues/70348
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
tokens = torch.randint(0, 30, (20, 2, 17))
prompt_len = torch.randint(2, 8, (20, 2, 1))
prompt_len[12] = 25
model = nn.Sequential(nn.Embedding(30, 12), nn.Linear(12, 30))
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step in range(20):
    labels = tokens[step, :, 1:].clone()
    labels[torch.arange(16) < prompt_len[step]] = -100
    logits = model(tokens[step, :, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten())  # origin: forward cross_entropy, step 12
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
