import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
enc, dec = nn.Linear(6, 8), nn.Linear(8, 1)
opt = torch.optim.Adam([*enc.parameters(), *dec.parameters()], 1e-2)
def unit_rows(g):
    return g / g.norm(dim=1, keepdim=True)  # origin: backward div, step 4
for step in range(8):
    x = torch.randn(12, 6)
    h = torch.tanh(enc(x))
    handle = h.register_hook(unit_rows)
    weight = (torch.linspace(1, 2, 12) - 0.25 * step).clamp(min=0)
    loss = (weight * (dec(h).squeeze(1) - x[:, 0]).square()).mean()
    opt.zero_grad(); loss.backward(); handle.remove(); opt.step()
print("final loss", loss.item())
