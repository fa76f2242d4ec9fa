"""Small models to time. A step of the MLP takes under 1 ms."""

from collections.abc import Iterator
from itertools import count

import torch
from torch import Tensor, nn


def mlp() -> tuple[nn.Module, Tensor]:
    layers = [nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)]
    return nn.Sequential(*layers), torch.randn(16, 32, 32)


def convolutional() -> tuple[nn.Module, Tensor]:
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 32), (32, 64), (64, 64)]:
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10)), torch.randn(16, 16, 3, 32, 32)


class Task(nn.Module):
    """Fits noise. At step `fail_at`, the loss takes the root of 0."""

    def __init__(self, is_convolutional: bool = False, fail_at: int | None = None) -> None:
        super().__init__()
        self.network, self.inputs = convolutional() if is_convolutional else mlp()
        self.targets = torch.randn(*self.inputs.shape[:2], 10)
        self.fail_at = fail_at

    def batches(self, generator: torch.Generator) -> Iterator[tuple[Tensor, Tensor, float]]:
        for step in count():
            yield self.inputs[step % 16], self.targets[step % 16], float(step != self.fail_at)

    def forward(self, batch: tuple[Tensor, Tensor, float]) -> Tensor:
        inputs, targets, weight = batch
        return (weight * nn.functional.mse_loss(self.network(inputs), targets)).sqrt()


class Large(Task):
    """The same with 100M parameters."""

    def __init__(self, fail_at: int | None = None, layers: int = 4) -> None:
        super().__init__(fail_at=fail_at)
        width = int((1e8 / layers) ** 0.5)
        hidden = [nn.Linear(width, width) for _ in range(layers)]
        self.network = nn.Sequential(nn.Linear(32, width), *hidden, nn.Linear(width, 10))
