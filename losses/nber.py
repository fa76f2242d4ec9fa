"""The negative bit error rate loss of each bit: (-p log2 p) ** (weight * p).

Here p is the probability that the decoder gives to the bit that was sent, and `weight` is the
paper's lambda (Dong et al., IEEE Communications Letters 2022, doi:10.1109/LCOMM.2022.3178959).
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from ._precision import widen

_TINY = 1e-10
_TAIL = 40.0  # from here on, log(-log sigmoid(s)) is -s to float64 precision
_FLOOR = -800.0  # from here down, p is 0 in float64


def naive(logits: Tensor, bits: Tensor, weight: float = 1.0) -> Tensor:
    """Clamp the log's result. Where p rounds to 0 the value is finite and the gradient is 0/0."""
    one = torch.sigmoid(logits)
    p = one**bits * (1 - one) ** (1 - bits)
    log_p = torch.log2(p).clamp(-100, _TINY)
    return (-p * log_p) ** (weight * (1 - one - bits).abs())


def clamped(logits: Tensor, bits: Tensor, weight: float = 1.0) -> Tensor:
    """Clamp everything. In float32 the gradient stays finite, and is 0 wherever a clamp bites."""
    one = torch.sigmoid(logits).clamp(_TINY, 1 - _TINY)
    p = (one**bits * (1 - one) ** (1 - bits)).clamp(_TINY, 1 - _TINY)
    log_p = torch.log2(p).clamp(-100, 0)
    return (-p * log_p) ** (weight * (1 - one - bits).abs() + _TINY)


def thread_fix(logits: Tensor, bits: Tensor, weight: float = 1.0) -> Tensor:
    """Clamp the log's input. For weight < 1 the outer power is still infinitely steep at p = 1."""
    one = torch.sigmoid(logits)
    p = one**bits * (1 - one) ** (1 - bits)
    log_p = torch.log2(p.clamp(min=_TINY))
    return (-p * log_p) ** (weight * (1 - one - bits).abs())


def safe(logits: Tensor, bits: Tensor, weight: float = 1.0) -> Tensor:
    """The same loss in log space, where p never has to be told from 0 or 1.

    `bits` must be 0 or 1: `naive` also takes soft labels, and this does not.
    """
    margin = (widen(logits) * (2 * bits.float() - 1)).clamp(min=_FLOOR)
    log_p = logsigmoid(margin)
    in_tail = margin > _TAIL
    log_surprise = torch.where(in_tail, -margin, torch.where(in_tail, 1.0, -log_p).log())
    log_base = log_p + log_surprise - math.log(math.log(2))
    return torch.exp(weight * (log_p.exp() * log_base)).to(logits.dtype)
