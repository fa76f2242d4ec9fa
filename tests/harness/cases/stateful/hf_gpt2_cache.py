import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
from transformers import GPT2Config, GPT2LMHeadModel
cfg = GPT2Config(vocab_size=40, n_positions=32, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(cfg).train()
opt = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(7):
    ids = torch.randint(1, 40, (2, 16))
    with torch.no_grad():
        cache = model(ids[:, :4], use_cache=True).past_key_values
    out = model(ids[:, 4:], past_key_values=cache, use_cache=True)
    answer = (torch.arange(11) >= torch.tensor([[2], [3 + 2 * step]])).float()
    logp = out.logits[:, :-1].log_softmax(-1).gather(2, ids[:, 5:, None]).squeeze(2)
    loss = -((logp * answer).sum(1) / answer.sum(1)).mean()  # origin: forward div, step 4
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
