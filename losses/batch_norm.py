"""Batch normalisation over the first axis, with no learned scale or shift."""

from torch import Tensor

from ._precision import widen


def naive(x: Tensor, eps: float = 1e-5) -> Tensor:
    """Epsilon outside the root. At zero variance the value is finite and the gradient is 0/0."""
    centred = x - x.mean(0)
    deviation = centred.square().mean(0).sqrt()
    return centred / (deviation + eps)


def safe(x: Tensor, eps: float = 1e-5) -> Tensor:
    """Epsilon under the root, as in `torch.nn.BatchNorm1d`, so the slope is at most 1/sqrt(eps).

    It departs from `naive` by about eps/deviation + eps/(2 variance), relatively: the two agree
    where the variance is far above `eps`.
    """
    wide = widen(x)
    shifted = wide - wide[:1].detach()  # a constant batch becomes exactly 0, whatever its size
    unit = shifted.detach().abs().amax(0).clamp(min=1)  # squares in this unit cannot overflow
    scaled = shifted / unit
    centred = scaled - scaled.mean(0)
    return (centred * (centred.square().mean(0) + eps / unit / unit).rsqrt()).to(x.dtype)
