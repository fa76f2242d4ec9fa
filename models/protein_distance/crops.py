"""Chains cut or padded to one length, as tensors."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from .chains import Chain

PADDING = 0
_ALPHABET = "XACDEFGHIKLMNPQRSTVWY"
TOKENS = len(_ALPHABET) + 1

Residues = tuple[Tensor, Tensor, Tensor]  # tokens, points in nanometres, which points are known


def encode(chain: Chain) -> Residues:
    tokens = [max(_ALPHABET.find(letter), 0) + 1 for letter in chain.sequence]
    points = [point or (0.0, 0.0, 0.0) for point in chain.points]
    known = [point is not None for point in chain.points]
    return torch.tensor(tokens), torch.tensor(points) / 10, torch.tensor(known)


def random_crops(
    chains: Sequence[Residues], length: int, count: int, generator: torch.Generator
) -> Iterator[Residues]:
    """Batches of `count` crops, from chains drawn in proportion to their length."""
    lengths = torch.tensor([float(len(tokens)) for tokens, _, _ in chains])
    while True:
        drawn = torch.multinomial(lengths, count, replacement=True, generator=generator)
        room = (lengths[drawn] - length).clamp(min=0) + 1
        starts = (torch.rand(count, generator=generator) * room).long()
        pairs = zip(drawn.tolist(), starts.tolist(), strict=True)
        yield _stack([_crop(chains[index], start, length) for index, start in pairs])


def tiles(chains: Sequence[Residues], length: int) -> Residues:
    """All of the chains, as one batch of consecutive crops."""
    return _stack(
        [_crop(chain, at, length) for chain in chains for at in range(0, len(chain[0]), length)]
    )


def _crop(chain: Residues, start: int, length: int) -> Residues:
    tokens, points, known = (part[start : start + length] for part in chain)
    short = length - len(tokens)
    return pad(tokens, (0, short)), pad(points, (0, 0, 0, short)), pad(known, (0, short))


def _stack(crops: Sequence[Residues]) -> Residues:
    tokens, points, known = map(torch.stack, zip(*crops, strict=True))
    return tokens, points, known
