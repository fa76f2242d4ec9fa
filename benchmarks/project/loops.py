"""Training loops as people write them, to time and to weigh."""

from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch
from torch import Tensor, nn


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(256, 64), nn.Linear(64, 256)
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.encoder(self.embed(tokens))).mean(1)


def build(name: str) -> tuple[nn.Module, Tensor, torch.optim.Optimizer]:
    """A classifier, 16 batches for it, and its optimizer."""
    if name == "MLP":
        layers = [nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)]
        model, inputs = nn.Sequential(*layers), torch.randn(16, 192, 64)
    elif name == "transformer":
        model, inputs = Transformer(), torch.randint(256, (16, 6, 32))
    else:
        from harness.losses.renlu import safe
        from harness.models.renlu_vgg11.network import vgg11

        model, inputs = (
            vgg11(partial(safe, alpha=1.5, knee=0.25), 0.125, 128, 32, 10),
            torch.randn(16, 16, 3, 32, 32),
        )
        return model, inputs, torch.optim.SGD(model.parameters(), momentum=0.9)
    return model, inputs, torch.optim.Adam(model.parameters())


def stepper(
    name: str, device: str = "cpu", wrap: Callable = lambda model: model
) -> Callable[[], None]:
    model, inputs, optimizer = build(name)
    model = wrap(model.to(device))
    labels = torch.randint(10, inputs.shape[:2], device=device)
    batches = cycle(zip(inputs.to(device), labels, strict=True))

    def step() -> None:
        x, y = next(batches)
        loss = nn.functional.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step
