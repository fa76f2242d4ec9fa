"""torchrun with_trainer.py FAULT, through Hugging Face's Trainer."""

import sys

import torch
from transformers import Trainer, TrainingArguments

from tests.harness.ranks.model import Net, batch


class Batches(torch.utils.data.Dataset):
    def __init__(self):
        self.step = -1

    def __len__(self):
        return 24

    def __getitem__(self, _):
        self.step += 1
        return {"inputs": batch(self.step, torch.distributed.get_rank(), sys.argv[1])}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, inputs):
        loss = self.net(*inputs).square().mean()
        print(f"rank {torch.distributed.get_rank()}: {loss.item().hex()}\n", end="", flush=True)
        return {"loss": loss}


torch.manual_seed(0)
arguments = TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo",
    per_device_train_batch_size=1,
    num_train_epochs=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
Trainer(Model(), arguments, lambda rows: rows[0], Batches()).train()
