"""Measuring many tensors with one transfer from the device."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from . import internals
from .distributed import local
from .roles import Role, declare_role

declare_role(__file__, Role.CHECKING)

FLOATS = {torch.half, torch.bfloat16, torch.float, torch.double, torch.cfloat, torch.cdouble}
_PLAIN_TENSORS = {Tensor, nn.Parameter}
_PIECE = 2**22  # elements to look at in one go, so that a huge tensor needs no huge temporaries


def measure(tensors: Sequence[Tensor], loss: Tensor | None = None) -> list[float]:
    """Each tensor's norm, then the loss. A norm is finite exactly if all the elements are."""
    extra = [] if loss is None else [loss]
    if not _PLAIN_TENSORS.issuperset(map(type, (*tensors, *extra))):
        tensors, extra = [*map(local, tensors)], [*map(local, extra)]
    if not tensors:
        return [scalar.item() for scalar in extra]
    was_enabled = torch.is_grad_enabled()
    internals.set_grad_enabled(False)  # cheaper than `no_grad`, on a path that every step takes
    try:
        values: list[float] = torch.stack([*internals.foreach_norm(tensors), *extra]).tolist()
    except RuntimeError:  # sparse tensors, or tensors on several devices
        return [*map(_careful_norm, tensors), *(scalar.item() for scalar in extra)]
    finally:
        internals.set_grad_enabled(was_enabled)
    if not math.isfinite(sum(values)):
        for index, tensor in enumerate(tensors):
            if not math.isfinite(values[index]):
                values[index] = _careful_norm(tensor)
    return values


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a dense array of values in memory, and nothing more."""
    return (
        type(tensor) in _PLAIN_TENSORS
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
    )


def is_freed(tensor: Tensor) -> bool:
    """Whether it has a shape and no memory, as sharded weights do between uses. Reading crashes."""
    return is_plain(part := local(tensor)) and part.numel() > part.untyped_storage().nbytes() == 0


def can_be_bad(tensor: Tensor) -> bool:
    return tensor.dtype in FLOATS and is_plain(tensor)


def is_finite(tensor: Tensor) -> bool:
    return all(piece.isfinite().all() for piece in pieces(tensor))


def has_nan(tensor: Tensor) -> bool:
    return any(piece.isnan().any() for piece in pieces(tensor))


def non_finite(tensor: Tensor) -> Tensor:
    """The mask of its bad elements. `isfinite` would make a temporary as large as the tensor."""
    if tensor.is_complex():
        return ~tensor.isfinite()
    return tensor.isnan().logical_or_(tensor.isposinf()).logical_or_(tensor.isneginf())


def whole_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def pieces(tensor: Tensor) -> Sequence[Tensor]:
    """The tensor's values, in flat pieces."""
    return _stored(tensor).reshape(-1).split(_PIECE)


def _careful_norm(tensor: Tensor) -> float:
    """The norm in units of the largest element: finite values can have a square that overflows."""
    parts = [piece for piece in pieces(tensor) if piece.numel()]
    peak = torch.stack([piece.abs().max() for piece in parts]).max().item() if parts else 0.0
    if peak == 0 or not math.isfinite(peak):
        return peak
    norm: float = peak * math.hypot(*((p.abs() / peak).float().norm().item() for p in parts))
    return min(norm, torch.finfo(torch.float64).max)


def _stored(tensor: Tensor) -> Tensor:
    tensor = local(tensor).detach()
    if tensor.layout == torch.strided:
        return tensor
    return (tensor.coalesce() if tensor.is_sparse else tensor).values()
