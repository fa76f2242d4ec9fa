"""The working precision of the safe ops."""

import torch
from torch import Tensor


def widen(x: Tensor) -> Tensor:
    """Lift half precision to float32, so that only the result has to fit the narrow type."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
