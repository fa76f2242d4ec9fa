"""Rank 1 meets a row of zeros at step 3."""

import os
import sys
from pathlib import Path

import torch
from torch import distributed, nn

import harness

floor, out = float(sys.argv[1]), Path(sys.argv[2])
distributed.init_process_group("gloo")
rank = distributed.get_rank()
if rank == 0:
    (out / "port").write_text(os.environ["MASTER_PORT"])
model = nn.parallel.DistributedDataParallel(nn.Linear(3, 4, bias=False))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(6):
    batch = torch.randn(8, 3) * ((rank, step) != (1, 3))
    loss = (model(batch).square().sum(1) + floor).sqrt().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
harness.log_score(-loss.item())
distributed.destroy_process_group()
