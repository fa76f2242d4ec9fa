# Model-written, after https://github.com/microsoft/LMOps/issues/38
import torch
from torch import nn

torch.manual_seed(0)
tokens = torch.randint(0, 12, (15, 2, 10))
prompt_len = torch.randint(2, 6, (15, 2, 1))
prompt_len[9] = 14
unused = torch.arange(16) >= 12
teacher, student = nn.Embedding(12, 16), nn.Embedding(12, 16)
opt = torch.optim.Adam(student.parameters(), lr=1e-2)

for step in range(15):
    with torch.no_grad():
        soft = teacher(tokens[step]).masked_fill(unused, -torch.inf).softmax(-1)
    logp = student(tokens[step]).masked_fill(unused, -torch.inf).log_softmax(-1)
    per_token = -(soft * logp).masked_fill(unused, 0.0).sum(-1)
    response = (torch.arange(10) >= prompt_len[step]).float()
    loss = (per_token * response).sum() / response.sum()  # origin: forward div, step 9
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
