import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
import copy
import random
random.seed(0)
q = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 2))
target = copy.deepcopy(q)
opt = torch.optim.Adam(q.parameters(), 1e-3)
memory, pos = [], torch.tensor([6.0, 3.0, 1.0])
for t in range(90):
    nxt = pos + torch.tensor([-0.25, -0.125, 0.0])
    reward = -torch.log(nxt[:2].norm())  # origin: data log, step 31
    memory.append((pos, random.randrange(2), reward, nxt))
    pos = nxt
    if len(memory) < 12:
        continue
    s, a, r, s2 = zip(*random.sample(memory, 3))
    with torch.no_grad():
        y = torch.stack(r) + 0.9 * target(torch.stack(s2)).amax(1)
    loss = F.mse_loss(q(torch.stack(s))[range(3), list(a)], y)
    opt.zero_grad(); loss.backward(); opt.step()
    if t % 10 == 0:
        target.load_state_dict(q.state_dict())
print("final loss", loss.item())
