import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
import copy
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
batches = queue.Queue(2)
def produce():
    g = torch.Generator().manual_seed(1)
    for _ in range(8):
        x = torch.randn(16, 5, generator=g)
        y = x[:, :2].clone()
        y[torch.rand(16, 2, generator=g) < 0.2] = float("nan")  # unlabelled entries
        batches.put((x, y))
    batches.put(None)
@torch.inference_mode()
def evaluate(model, x, y):
    return (model(x) - y).abs().nanmean().item()
threading.Thread(target=produce, daemon=True).start()
net = nn.Linear(5, 2)
opt = torch.optim.SGD(net.parameters(), 0.1)
scores = []
with ThreadPoolExecutor(1) as pool:
    while (item := batches.get()) is not None:
        x, y = item
        known = ~y.isnan()
        loss = F.mse_loss(net(x)[known], y[known])
        opt.zero_grad(); loss.backward(); opt.step()
        scores.append(pool.submit(evaluate, copy.deepcopy(net), x, y))
print("mae", [round(s.result(), 3) for s in scores])
print("final loss", loss.item())
