"""Decoding: from noisy symbols to a logit for each message bit."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from .channel import reed_muller, transmit

BitLoss = Callable[[Tensor, Tensor, float], Tensor]

_HELD_OUT_MESSAGES = 4096


class Decoding(nn.Module):
    def __init__(
        self,
        loss: BitLoss,
        weight: float,
        order: int,
        variables: int,
        noise: float,
        hidden: Sequence[int],
        batch_size: int,
    ) -> None:
        super().__init__()
        self.loss, self.weight, self.noise, self.batch_size = loss, weight, noise, batch_size
        self.code = reed_muller(order, variables)
        bits, length = self.code.shape
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([length, *hidden, bits]):
            layers += [nn.Linear(inputs, outputs), nn.ReLU()]
        self.decoder = nn.Sequential(*layers[:-1])

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        while True:
            yield transmit(self.code, self.batch_size, self.noise, generator)

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        received, bits = batch
        return self.loss(self.decoder(received), bits, self.weight).mean()

    def score(self) -> float:
        """The share of held-out bits decoded rightly. Chance is 0.5."""
        generator = torch.Generator().manual_seed(0)
        received, bits = transmit(self.code, _HELD_OUT_MESSAGES, self.noise, generator)
        logits = self.decoder(received.to(next(self.parameters()).device)).cpu()
        return float(((logits > 0) == bits.bool()).float().mean())


def probe(loss: BitLoss, logit: Tensor, weight: float, right: bool) -> Tensor:
    """The loss of logits that point to the bit that was sent, or away from it."""
    return loss(logit, ((logit > 0) == right).to(logit.dtype), weight)
