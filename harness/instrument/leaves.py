"""The tensors that a backward pass gives gradients to."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import Node

from . import internals
from .registry import Named


def node_of(tensor: Tensor) -> Node | None:
    """Its `grad_fn`, which torch refuses to give for some views whose base has been changed."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def roots_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The tensors that a call of `backward` starts from."""
    given = args[0] if args else kwargs["tensors"]
    if isinstance(given, Tensor):
        return [given]
    return [leaf for leaf in internals.tree_leaves(given) if isinstance(leaf, Tensor)]


def leaves_of(roots: Iterable[Any]) -> list[Tensor]:
    """Walk the autograd graph below `roots`. This finds weights that no module or optimizer has."""
    stack = [root.grad_fn for root in roots if isinstance(root, Tensor) and root.grad_fn]
    seen: set[Any] = {None, *stack}
    leaves = []
    while stack:
        node: Any = stack.pop()
        edges = node.next_functions
        if not edges and hasattr(node, "variable"):
            leaves.append(node.variable)
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                stack.append(child)
    return leaves


def nodes_of(roots: Iterable[Tensor]) -> set[int]:
    """The numbers of the backward nodes below `roots`. Graphs that share one overlap."""
    stack: list[Any] = [node for node in map(node_of, roots) if node]
    seen = set(stack)
    while stack:
        children = {child for child, _ in stack.pop().next_functions if child} - seen
        seen |= children
        stack += children
    return {internals.node_number(node) for node in seen if node.next_functions}


def gradients_of(tensors: Named) -> Named:
    return {name: grad for name, tensor in tensors.items() if (grad := tensor.grad) is not None}
