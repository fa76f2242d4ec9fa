import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.out = nn.Embedding(20, 16), nn.Linear(16, 20)
        self.enc = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
        pos = torch.arange(32.0)[:, None]
        decay = torch.sqrt(1 - pos / 12)  # origin: data sqrt, step 5
        self.table = torch.sin(pos * torch.logspace(0, -3, 16)) * decay
    def forward(self, ids):
        n = ids.size(1)
        mask = nn.Transformer.generate_square_subsequent_mask(n)
        return self.out(self.enc(self.emb(ids) + self.table[:n], mask))
net = LM()
opt = torch.optim.AdamW(net.parameters(), 1e-3)
for step in range(8):
    ids = torch.randint(20, (4, 5 + 2 * step))
    loss = F.cross_entropy(net(ids[:, :-1]).transpose(1, 2), ids[:, 1:])
    opt.zero_grad(); loss.backward(); opt.step()
print("final loss", loss.item())
