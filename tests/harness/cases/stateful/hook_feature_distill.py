import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
import copy
student = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 5), nn.ReLU(), nn.Linear(5, 2))
teacher = copy.deepcopy(student).requires_grad_(False).eval()
feats = []
for m in (student, teacher):
    m[3].register_forward_hook(lambda mod, inp, out: feats.append(out))
opt = torch.optim.SGD(student.parameters(), 0.05)
for step in range(10):
    x = torch.randn(16, 8)
    loss = F.cross_entropy(student(x), (x[:, 0] > 0).long())
    with torch.no_grad():
        teacher(x)
    t, s = feats.pop(), feats.pop()
    if step >= 3:
        gap = (s - t).square().sum(0)
        loss = loss + gap.sqrt().mean()  # origin: backward sqrt, step 3
    opt.zero_grad(); loss.backward(); opt.step()
    for pt, ps in zip(teacher.parameters(), student.parameters()):
        pt.data.lerp_(ps.data, 1.0 if step < 3 else 0.01)
print("final loss", loss.item())
