import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
adj = (torch.rand(12, 12) < 0.15).float()
inv = adj.sum(1).pow(-1)
inv[inv.isinf()] = 0
adj = (inv[:, None] * adj).to_sparse_csr()
emb, fc = nn.Embedding(40, 8, sparse=True), nn.Linear(8, 8)
opts = [torch.optim.SparseAdam(emb.parameters()), torch.optim.Adam(fc.parameters())]
for step in range(5):
    h = torch.sparse.mm(adj, emb(torch.randint(40, (12,))))
    ragged = torch.nested.as_nested_tensor([h[:5], h[5:]])
    out = torch.nested.to_padded_tensor(fc(ragged), -torch.inf).amax(1)
    q = torch.quantize_per_tensor(out.detach(), 0.1, 0, torch.qint8)
    loss = F.mse_loss(out, q.dequantize()) + out.square().mean()
    for o in opts: o.zero_grad()
    loss.backward()
    for o in opts: o.step()
print("final loss", loss.item())
