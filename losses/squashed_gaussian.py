"""The log-density of each action tanh(u), where u is drawn from Normal(mean, exp(log_std))."""

import math

import torch
from torch import Tensor

from ._precision import widen


def naive(u: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The textbook change of variables. In float32 tanh is exactly 1 from 9.01: this is log 0."""
    return _gaussian(u, mean, log_std) - torch.log(1 - torch.tanh(u).square())


def atanh(u: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Recover u from the action, as code that stores only actions does. atanh(1) is infinite."""
    recovered = torch.atanh(torch.tanh(u))
    return _gaussian(recovered, mean, log_std) + 2 * _log_cosh(recovered)


def epsilon(u: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """Add 1e-6 inside the log: finite, but the correction stops growing at 13.8."""
    return _gaussian(u, mean, log_std) - torch.log(1 - torch.tanh(u).square() + 1e-6)


def safe(u: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    """The same density, with -log(1 - tanh² u) written as 2 log cosh u, which never saturates."""
    wide = widen(u)
    return (_gaussian(wide, widen(mean), widen(log_std)) + 2 * _log_cosh(wide)).to(u.dtype)


def _gaussian(u: Tensor, mean: Tensor, log_std: Tensor) -> Tensor:
    # The last factor is 1. It carries the gradient to log_std, which so cannot overflow on the way.
    fixed = log_std.detach()
    z = (u - mean) * torch.exp(-fixed) * torch.exp(fixed - log_std)
    return -(0.5 * z) * z - log_std - 0.5 * math.log(2 * math.pi)


def _log_cosh(u: Tensor) -> Tensor:
    size = u.abs()
    far = size + torch.log1p(torch.exp(-2 * size)) - math.log(2)
    is_near = size < 1  # the far form cancels here
    near = -0.5 * torch.log1p(-torch.tanh(torch.where(is_near, u, 0.0)).square())
    return torch.where(is_near, near, far)
