"""Usage: fit.py STEPS VALIDATION_BATCHES [fail]. Trains a conv net, and prints its peak memory.

With `fail` it trains the transformer, and prints the time just before its last step turns NaN.
"""

import re
import sys
import time
from pathlib import Path

import torch
from loops import build
from small import convolutional

steps, validation_batches = int(sys.argv[1]), int(sys.argv[2])
if fails := "fail" in sys.argv:
    model, inputs, optimizer = build("transformer")
    batch = inputs[0]
else:
    model, _ = convolutional()
    batch, optimizer = torch.randn(512, 3, 32, 32), torch.optim.Adam(model.parameters())

for step in range(steps):
    is_last = step == steps - 1
    loss = (model(batch.clone()).square().mean() * (not (fails and is_last))).sqrt()
    if fails and is_last:
        print(time.time(), flush=True)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

total, predictions = torch.zeros(()), []
with torch.no_grad():
    for _ in range(validation_batches):
        output = model(torch.randn(32, 3, 32, 32))
        total += output.square().mean()
        predictions.append(output.argmax(1).tolist())
print(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1e3)
