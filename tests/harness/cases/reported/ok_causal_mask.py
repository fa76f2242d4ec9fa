# Model-written, after https://github.com/tatp22/linformer-pytorch/pull/19
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.qkv = nn.Linear(8, 24)
        self.register_buffer("future", torch.full((6, 6), -torch.inf).triu(1))

    def forward(self, tokens):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, dim=-1)
        scores = q @ k.transpose(1, 2) / 8 ** 0.5 + self.future
        return self.head(scores.softmax(-1) @ v)


model = TinyLM()
opt = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step in range(20):
    tokens = (torch.randint(0, 20, (8, 1)) + torch.arange(7)) % 20
    loss = F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
