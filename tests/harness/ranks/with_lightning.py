"""python with_lightning.py FAULT. Lightning starts the other ranks itself."""

import sys

import lightning
import torch

from tests.harness.ranks.model import Net, batch


class Batches(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (batch(step, torch.distributed.get_rank(), sys.argv[1]) for step in range(8))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def training_step(self, inputs):
        loss = self.net(*inputs).square().mean()
        self.log("loss", loss, sync_dist=True)
        print(f"rank {self.global_rank}: {loss.item().hex()}\n", end="", flush=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


torch.manual_seed(0)
trainer = lightning.Trainer(
    accelerator="cpu",
    devices=3,
    strategy="ddp",
    max_epochs=1,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)
trainer.fit(Module(), torch.utils.data.DataLoader(Batches(), batch_size=None))
