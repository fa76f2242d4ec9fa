"""Classify from a few labels, while denoising every layer on all the images."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from .. import digits
from .network import Decoder, Encoder

_CLASSES = 10
_INPUT_COST, _LATENT_COST = 10.0, 0.1


class SemiSupervised(nn.Module):
    def __init__(
        self,
        normalise: Callable[..., Tensor],
        eps: float,
        start: float,
        hidden: Sequence[int],
        noise: float,
        labels_per_class: int,
        batch_size: int,
    ) -> None:
        super().__init__()
        self.noise, self.batch_size = noise, batch_size
        (images, self.labels), self.held_out = digits.split()
        self.images = images.flatten(1)
        self.labelled = torch.cat(
            [torch.where(self.labels == digit)[0][:labels_per_class] for digit in range(_CLASSES)]
        )
        sizes = [self.images.shape[1], *hidden, _CLASSES]
        self.encoder = Encoder(sizes, partial(normalise, eps=eps))
        self.decoder = Decoder(sizes, partial(normalise, eps=eps), start)

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        while True:
            shape = (self.batch_size,)
            known = self.labelled[torch.randint(len(self.labelled), shape, generator=generator)]
            unknown = torch.randint(len(self.images), shape, generator=generator)
            yield self.images[known], self.labels[known], self.images[unknown]

    def forward(self, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        labelled, labels, unlabelled = batch
        images = torch.cat([labelled, unlabelled])
        logits, corrupted = self.encoder(images, self.noise)
        _, clean = self.encoder(images)
        first, *rest = map(mse_loss, self.decoder(logits, corrupted), clean)
        denoising = _INPUT_COST * first + _LATENT_COST * torch.stack(rest).sum()
        return cross_entropy(logits[: len(labels)], labels) + denoising

    def score(self) -> float:
        """Held-out accuracy of the clean encoder, normalised by the held-out set's statistics."""
        images, labels = self.held_out
        logits, _ = self.encoder(images.flatten(1).to(self.encoder.logit_scale.device))
        return float((logits.argmax(1).cpu() == labels).float().mean())


def probe(normalise: Callable[..., Tensor], spread: Tensor, eps: float) -> Tensor:
    """The first output for a batch of two, at +spread and -spread."""
    return normalise(torch.stack([spread, -spread]), eps=eps)[0]
