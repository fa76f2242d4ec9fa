"""A Reed-Muller code, sent as BPSK over a Gaussian channel."""

from itertools import combinations

import torch
from torch import Tensor


def reed_muller(order: int, variables: int) -> Tensor:
    """The generator matrix of RM(order, variables): a row for each monomial up to that degree."""
    if not 0 <= order <= variables:
        raise ValueError(f"a Reed-Muller code needs 0 <= order <= variables, not order {order}")
    points = (torch.arange(2**variables) >> torch.arange(variables).unsqueeze(1)) & 1
    monomials = [
        points[list(factors)].prod(0)
        for degree in range(order + 1)
        for factors in combinations(range(variables), degree)
    ]
    return torch.stack(monomials).float()


def transmit(
    code: Tensor, count: int, noise: float, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Draw `count` messages, and return what is received with the bits that were sent."""
    bits = torch.randint(2, (count, len(code)), generator=generator).float()
    symbols = 1 - 2 * (bits @ code % 2)
    return symbols + noise * torch.randn(symbols.shape, generator=generator), bits
