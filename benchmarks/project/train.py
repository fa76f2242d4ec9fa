"""Usage: train.py BLOCKS STEPS mlp|convolutional. Prints the seconds of a step.

The figure is that of the fastest block of steps, which leaves out start-up and other processes.
"""

import sys
import time
from itertools import islice

import torch
from small import Task

blocks, steps = int(sys.argv[1]), int(sys.argv[2])
task = Task(is_convolutional=sys.argv[3] == "convolutional")
optimizer = torch.optim.SGD(task.parameters())
batches = task.batches(torch.Generator())
taken = []
for _ in range(blocks):
    started = time.perf_counter()
    for batch in islice(batches, steps):
        optimizer.zero_grad()
        task(batch).backward()
        optimizer.step()
    taken.append(time.perf_counter() - started)
print(min(taken) / steps)
