"""Image classification with cross-entropy."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from . import data
from .network import rescale, vgg11

_RESCALING_IMAGES = 64


class Classification(nn.Module):
    """Train VGG11. `start` is the activation to rescale the weights through: by default its own."""

    def __init__(
        self,
        activation: Callable[..., Tensor],
        alpha: float,
        start: Callable[..., Tensor] | None,
        deviation: float,
        width: float,
        head: int,
        dataset: str,
        root: str,
        image_size: int,
        batch_size: int,
    ) -> None:
        super().__init__()
        if image_size < 32:
            raise ValueError(f"VGG11 needs an image_size of at least 32, not {image_size}")
        self.images = data.load(dataset, root, image_size)
        self.batch_size = batch_size
        renlu = partial(activation, alpha=alpha)
        self.network = vgg11(renlu, width, head, image_size, self.images.classes)
        sample, _ = next(iter(DataLoader(self.images.training, _RESCALING_IMAGES, shuffle=True)))
        rescale(self.network, sample, partial(start or activation, alpha=alpha), deviation)

    def batches(self, generator: torch.Generator) -> Iterable[Sequence[Tensor]]:
        return DataLoader(self.images.training, self.batch_size, shuffle=True, generator=generator)

    def forward(self, batch: Sequence[Tensor]) -> Tensor:
        images, labels = batch
        return cross_entropy(self.network(images), labels)

    def score(self) -> float:
        """Held-out accuracy."""
        device = next(self.parameters()).device
        hits = [
            self.network(images.to(device)).argmax(1).cpu() == labels
            for images, labels in DataLoader(self.images.held_out, 64)
        ]
        return torch.cat(hits).float().mean().item()


def probe(activation: Callable[..., Tensor], x: Tensor, alpha: float) -> Tensor:
    """One activation."""
    return activation(x, alpha=alpha)
