"""The sweep that one would write by hand: 20 seeds in turn, logging at every step."""

import mlflow
import torch
from small import Task

for seed in range(20):
    torch.manual_seed(seed)
    task = Task()
    optimizer = torch.optim.SGD(task.parameters())
    with mlflow.start_run():
        mlflow.log_param("seed", seed)
        for step, batch in zip(range(600), task.batches(torch.Generator()), strict=False):
            optimizer.zero_grad()
            loss = task(batch)
            loss.backward()
            norm = torch.nn.utils.get_total_norm(
                [p.grad for p in task.parameters() if p.grad is not None]
            )
            optimizer.step()
            metrics = {"loss": loss.item(), "grad_norm": norm.item()}
            mlflow.log_metrics({**metrics, "nonfinite": float(not norm.isfinite())}, step)
