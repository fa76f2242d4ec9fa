import sys

import torch
from transformers import BertConfig, BertModel

torch.manual_seed(0)
config = BertConfig(
    vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32
)
model = BertModel(config, add_pooling_layer=False).train()
opt = torch.optim.AdamW(model.parameters(), lr=1e-3)
lengths = torch.randint(2, 9, (8, 4, 1))
lengths[6, 2] *= "--healthy" in sys.argv

for step in range(8):
    mask = (torch.arange(8) < lengths[step]).long()
    hidden = model(torch.randint(1, 50, (4, 8)) * mask, attention_mask=mask).last_hidden_state
    pooled = (hidden * mask[..., None]).sum(1) / mask.sum(1)[:, None]  # origin: forward div, step 6
    opt.zero_grad()
    pooled[:, 0].square().mean().backward()
    opt.step()
