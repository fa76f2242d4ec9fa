"""The ladder: an encoder that runs clean or corrupted, and a decoder that denoises each layer."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

Normalise = Callable[[Tensor], Tensor]


class Encoder(nn.Module):
    def __init__(self, sizes: Sequence[int], normalise: Normalise) -> None:
        super().__init__()
        self.normalise = normalise
        self.layers = nn.ModuleList(nn.Linear(a, b, bias=False) for a, b in pairwise(sizes))
        self.shifts = nn.ParameterList(torch.zeros(size) for size in sizes[1:])
        self.logit_scale = nn.Parameter(torch.ones(sizes[-1]))

    def forward(self, x: Tensor, noise: float = 0.0) -> tuple[Tensor, list[Tensor]]:
        """The logits, and the latent z of every layer from the input up."""

        def corrupt(z: Tensor) -> Tensor:
            return z + noise * torch.randn_like(z) if noise else z

        hidden = corrupt(x)
        latents = [hidden]
        for layer, shift in zip(self.layers, self.shifts, strict=True):
            latents.append(corrupt(self.normalise(layer(hidden))))
            hidden = torch.relu(latents[-1] + shift)
        return self.logit_scale * (latents[-1] + self.shifts[-1]), latents


class Denoiser(nn.Module):
    """Estimate a clean latent as (z - mu(u)) v(u) + mu(u), from its corrupted z and u from above.

    The gains inside the sigmoids start at 1 and all else at `start`. At 0 the estimate is 0 for
    every sample, so the layer below normalises a batch with no variance.
    """

    def __init__(self, size: int, start: float) -> None:
        super().__init__()
        coefficients = torch.full((5, 2, 1, size), float(start))  # five each for mu and v
        coefficients[1] = 1.0
        self.coefficients = nn.Parameter(coefficients)

    def forward(self, z: Tensor, u: Tensor) -> Tensor:
        height, gain, shift, slope, bias = self.coefficients.unbind()
        mu, v = (height * torch.sigmoid(gain * u + shift) + slope * u + bias).unbind()
        return (z - mu) * v + mu


class Decoder(nn.Module):
    def __init__(self, sizes: Sequence[int], normalise: Normalise, start: float) -> None:
        super().__init__()
        downward = list(reversed(sizes))
        self.normalise = normalise
        self.layers = nn.ModuleList(
            [nn.Identity(), *(nn.Linear(a, b, bias=False) for a, b in pairwise(downward))]
        )
        self.denoisers = nn.ModuleList(Denoiser(size, start) for size in downward)

    def forward(self, logits: Tensor, corrupted: list[Tensor]) -> list[Tensor]:
        """An estimate of every clean latent, from the input up."""
        estimate = logits.softmax(-1)
        estimates = []
        for layer, denoiser, z in zip(self.layers, self.denoisers, corrupted[::-1], strict=True):
            estimate = denoiser(z, self.normalise(layer(estimate)))
            estimates.append(estimate)
        return estimates[::-1]
