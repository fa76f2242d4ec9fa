"""Usage: train.py STEPS perceptron|convolutional. Prints the seconds of a step, start-up aside."""

import sys
import time

import torch
from small import Task

WARM_UP = 5

steps = int(sys.argv[1])
task = Task(is_convolutional=sys.argv[2] == "convolutional")
optimizer = torch.optim.SGD(task.parameters())
for step, batch in zip(range(-WARM_UP, steps), task.batches(torch.Generator()), strict=False):
    if step == 0:
        started = time.perf_counter()
    optimizer.zero_grad()
    task(batch).backward()
    optimizer.step()
print((time.perf_counter() - started) / steps)
