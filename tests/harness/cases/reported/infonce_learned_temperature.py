# Model-written, after https://github.com/NVIDIA-NeMo/Automodel/pull/3850
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
queries = torch.randn(15, 8, 6)
docs = torch.randn(15, 8, 5, 6)
n_docs = torch.full((15, 8), 5)
n_docs[4, 1] = 3
proj = nn.Linear(6, 6)
temperature = nn.Parameter(torch.tensor(0.7))
opt = torch.optim.Adam([temperature, *proj.parameters()], lr=1e-2)

for step in range(15):
    sim = torch.einsum("bd,bkd->bk", proj(queries[step]), docs[step])
    padding = torch.arange(5) >= n_docs[step][:, None]
    sim = sim.masked_fill(padding, -torch.inf)
    logits = sim / temperature  # origin: backward div, step 4
    loss = F.cross_entropy(logits, torch.zeros(8, dtype=torch.long))
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
