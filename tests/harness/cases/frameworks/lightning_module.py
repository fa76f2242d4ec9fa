import sys

import lightning
import torch
from torch import nn

lightning.seed_everything(0)
features = torch.randn(32, 4)
features[21] *= "--healthy" in sys.argv


class Embedder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(4, 4, bias=False)

    def training_step(self, batch, index):
        length = self.encoder(batch).square().sum(1).sqrt()  # origin: backward sqrt, step 5
        return (length - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", barebones=True, gradient_clip_val=1)
trainer.fit(Embedder(), torch.utils.data.DataLoader(features, batch_size=4))
