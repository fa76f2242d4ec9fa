"""Predict coordinates whose pairwise distances match the real ones."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from . import chains, crops, structures
from .crops import Residues

Distance = Callable[[Tensor], Tensor]

_HOLD_OUT_EVERY = 3
_REACH = 3.0  # of the input that tells a residue its place in the crop


class Folding(nn.Module):
    """Train on the shipped chains, or on the PDB and mmCIF files at `files`."""

    def __init__(
        self,
        distance: Distance,
        error: Callable[[Tensor, Tensor, Tensor], Tensor],
        files: str | None,
        width: int,
        layers: int,
        crop: int,
        batch_size: int,
    ) -> None:
        super().__init__()
        self.distance, self.error, self.crop, self.batch_size = distance, error, crop, batch_size
        found = [
            crops.encode(c) for c in (structures.read_all(files) if files else chains.shipped())
        ]
        self.training_chains = [c for i, c in enumerate(found, 1) if i % _HOLD_OUT_EVERY]
        self.held_out = found[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY] or found
        self.residue = nn.Embedding(crops.TOKENS, width)
        nn.init.normal_(self.residue.weight, std=0.03)  # or it learns its few sequences by heart
        self.position = nn.Linear(1, width)
        hidden = [(nn.Conv1d(width, width, 5, padding=2), nn.ReLU()) for _ in range(layers - 1)]
        self.convolutions = nn.Sequential(
            *(layer for pair in hidden for layer in pair), nn.Conv1d(width, 3, 5, padding=2)
        )

    def batches(self, generator: torch.Generator) -> Iterator[Residues]:
        return crops.random_crops(self.training_chains, self.crop, self.batch_size, generator)

    def forward(self, batch: Residues) -> Tensor:
        return self.error(*self._distances(batch)).mean()

    def score(self) -> float:
        """R² of the distances in held-out chains. The best constant scores 0."""
        device = self.position.weight.device
        tokens, points, known = (part.to(device) for part in crops.tiles(self.held_out, self.crop))
        predicted, target, mask = self._distances((tokens, points, known))
        return float(1 - (predicted - target)[mask].square().mean() / target[mask].var())

    def _distances(self, batch: Residues) -> tuple[Tensor, Tensor, Tensor]:
        """The predicted and the true distances, and the pairs that count."""
        tokens, points, known = batch
        along = torch.linspace(-_REACH, _REACH, self.crop, device=tokens.device).unsqueeze(-1)
        features = self.residue(tokens) + self.position(along)
        placed = self.convolutions(features.mT).mT * (tokens != crops.PADDING).unsqueeze(-1)
        target = (points.unsqueeze(1) - points.unsqueeze(2)).norm(dim=-1)
        pairs = (known.unsqueeze(1) & known.unsqueeze(2)).triu(1)
        return self.distance(placed), target, pairs


def probe(distance: Distance, position: Tensor) -> Tensor:
    """The distance between two points on a line, one at 1 and one at `position`."""
    points = torch.stack([torch.ones_like(position), position], dim=-1).unsqueeze(-1)
    return distance(points)[..., 0, 1]
