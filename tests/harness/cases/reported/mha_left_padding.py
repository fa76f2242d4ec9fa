# Model-written, after https://github.com/pytorch/pytorch/issues/41508
import torch
from torch import nn
import torch.nn.functional as F

torch.manual_seed(0)
tokens = torch.randint(1, 20, (15, 4, 7))
tokens[6, 2, :3] = 0
embed, head = nn.Embedding(20, 8), nn.Linear(8, 20)
attention = nn.MultiheadAttention(8, 2, batch_first=True)
opt = torch.optim.Adam(nn.ModuleList([embed, attention, head]).parameters(), lr=1e-2)
future = torch.ones(6, 6, dtype=torch.bool).triu(1)

for step in range(15):
    inputs, targets = tokens[step, :, :-1], tokens[step, :, 1:]
    h = embed(inputs)
    h, _ = attention(h, h, h, attn_mask=future, key_padding_mask=inputs == 0)  # origin: forward multi_head_attention_forward, step 6
    loss = F.cross_entropy(head(h).transpose(1, 2), targets, ignore_index=0)
    opt.zero_grad()
    loss.backward()
    opt.step()
print("final loss", loss.item())
