import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
emb, head = nn.Embedding(30, 8).half().requires_grad_(False), nn.Linear(8, 3)
opt = torch.optim.Adam(head.parameters(), 1e-3)
for step in range(8):
    if step == 4:
        emb.requires_grad_(True)
        opt.add_param_group({"params": list(emb.parameters())})
    ids = torch.randint(30, (6,))
    loss = F.cross_entropy(head(emb(ids).float()), ids % 3)
    opt.zero_grad(); loss.backward()
    opt.step()  # origin: optimizer Adam.step, step 4
print("final loss", loss.item())
