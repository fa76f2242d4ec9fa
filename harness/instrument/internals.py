"""Every use of torch's private interface. Each one has a test."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data._utils import fetch

FETCHERS = (fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher)
MODULE_CALL = nn.Module._call_impl.__code__
ENGINE_ENTRY = torch.autograd.graph._engine_run_backward.__code__

foreach_norm: Callable[..., Sequence[Tensor]] = torch._foreach_norm
tree_leaves: Callable[[Any], list[Any]] = _pytree.tree_leaves
is_transformed: Callable[[Tensor], bool] = torch._C._functorch.is_functorch_wrapped_tensor
running_node: Callable[[], Node | None] = torch._C._current_autograd_node


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # compiled code runs eagerly while traced, so torch's guard is wasted time


def own_buffers(module: nn.Module) -> Any:
    """The module's live mapping of buffers, which also holds those that are None."""
    return module._buffers


def metadata_of(node: Any) -> dict[str, Any]:
    """A dictionary that lives as long as the backward node does."""
    return node.metadata


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of the zeros without memory that some derivatives give."""
    return tensor._is_zerotensor()


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values()


def schema_of(op: Any) -> tuple[str, list[tuple[str, bool]]]:
    """An aten op's name, and its arguments' names with whether it writes to them."""
    arguments = [
        (argument.name, bool(argument.alias_info and argument.alias_info.is_write))
        for argument in op._schema.arguments
    ]
    return op._schema.name.partition("::")[2], arguments


def out_arguments(op: Any) -> set[str]:
    """The arguments that only receive an aten op's results. `Tag.out` needs torch 2.13."""
    return {argument.name for argument in op._schema.arguments if argument.is_out}


def saved_tensors(node: Node, names: Iterable[str]) -> dict[str, Tensor]:
    """What a backward node kept of its forward call, where reading it has no side effect."""
    found = {}
    for name in names:
        # A tensor that a hook packed, as checkpointing does, may be unpacked only once.
        if getattr(getattr(node, f"_raw_saved_{name}", None), "unpack_hook", True) is None:
            tensor = getattr(node, f"_saved_{name}")
            if isinstance(tensor, Tensor):
                found[name] = tensor
    return found
