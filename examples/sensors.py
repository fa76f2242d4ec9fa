"""A task whose DataLoader has workers: tell slow from fast oscillations in a sensor's readings.

The sensor clips, so a window now and then is flat, and standardising it is 0/0.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

WINDOW = 32


def standardise(window: Tensor) -> Tensor:
    return (window - window.mean()) / window.std()


def standardise_safely(window: Tensor) -> Tensor:
    return (window - window.mean()) * (window.var() + 1e-6).rsqrt()


class Windows(Dataset[tuple[Tensor, Tensor]]):
    def __init__(self, count: int, clip: float, prepare: Callable[[Tensor], Tensor]) -> None:
        self.prepare = prepare
        self.is_fast = torch.randint(2, (count,))
        angles = torch.arange(WINDOW) * (0.3 + 0.6 * self.is_fast[:, None])
        signal = torch.sin(angles + 6.28 * torch.rand(count, 1)) + torch.randn(count, 1)
        self.readings = (signal + 0.1 * torch.randn(count, WINDOW)).clamp(-clip, clip)

    def __len__(self) -> int:
        return len(self.readings)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.prepare(self.readings[index]), self.is_fast[index]


class Task(nn.Module):
    def __init__(self, prepare: Callable[[Tensor], Tensor], clip: float, workers: int) -> None:
        super().__init__()
        self.workers = workers
        self.network = nn.Sequential(nn.Linear(WINDOW, 32), nn.ReLU(), nn.Linear(32, 2))
        self.windows, self.held_out = Windows(2048, clip, prepare), Windows(256, clip, prepare)

    def batches(self, generator: torch.Generator) -> Iterable[Sequence[Tensor]]:
        return DataLoader(
            self.windows, batch_size=32, shuffle=True, generator=generator, num_workers=self.workers
        )

    def forward(self, batch: Sequence[Tensor]) -> Tensor:
        windows, is_fast = batch
        return nn.functional.cross_entropy(self.network(windows), is_fast)

    def score(self) -> float:
        windows, is_fast = next(iter(DataLoader(self.held_out, batch_size=256)))
        logits = self.network(windows.to(next(self.parameters()).device)).cpu()
        return (logits.argmax(1) == is_fast).float().mean().item()
