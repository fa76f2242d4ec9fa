"""What there is to know of the running op beside its operands."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from ..instrument import internals
from .arguments import Arguments
from .births import Background
from .kernel_calls import KernelCall
from .lineage import Lineage
from .marks import Marks
from .ops import Op, Operands, floats_in
from .sites import Site

_FORWARD = "nan-harness forward call"  # a key in the metadata of a backward node
_SAVED = {"self": "input", "other": "second input", "result": "result"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow", "addcmul", "addcdiv", "lerp"}


class ForwardCall(NamedTuple):
    """What a backward node is told of the call that made it. All but the site is for the focus."""

    site: Site
    is_pointwise: bool
    call: KernelCall | None = None
    background: Background = Background()

    def attach(self, result: Tensor) -> None:
        if node := internals.base_of(result).grad_fn:
            internals.metadata_of(node).setdefault(_FORWARD, self)

    @staticmethod
    def running() -> "ForwardCall | None":
        """The one that is being differentiated."""
        node = internals.running_node()
        return internals.metadata_of(node).get(_FORWARD) if node else None


class HiddenNodes:
    """Under `torch.func`, a node belongs to a wrapper, which the tracer never sees.

    It is made just before its op is dispatched, so it is known by its number until it runs.
    """

    def __init__(self) -> None:
        self._calls: dict[int, ForwardCall] = {}
        self._next = internals.next_node_number()

    def take_new(self) -> range:
        """The numbers of those made since this was last asked."""
        first, self._next = self._next, internals.next_node_number()
        return range(first, self._next)

    def add(self, numbers: range, call: ForwardCall) -> None:
        self._calls.update(dict.fromkeys(numbers, call))

    def attach_to_running(self) -> None:
        node = internals.running_node() if self._calls else None
        if node and (call := self._calls.get(internals.node_number(node))):
            internals.metadata_of(node).setdefault(_FORWARD, call)


@dataclass
class Surroundings:
    op: Op
    marks: Marks
    originals: dict[int, Tensor]  # by the id of their copies from before the op wrote to them
    last_number: Lineage
    workspaces: set[int]  # the operands, by id, that the forward kernel kept for this one
    state_name: Callable[[Tensor], str | None]
    weight_name: Callable[[Tensor], str | None]
    find_arguments: Callable[[], Arguments]

    @cached_property
    def arguments(self) -> Arguments:
        return self.find_arguments()

    def lineage_of(self, value: Any) -> Lineage:
        """The past of a tensor or a number."""
        if isinstance(value, Tensor):
            return self.marks.of(self._original(value))
        # It may have left torch through .item(). But an infinity that only fills is a mask.
        is_computed = math.isnan(abs(value)) or self.op.name in _ARITHMETIC
        return self.last_number if is_computed else ()

    def label_of(self, tensor: Tensor) -> str | None:
        tensor = self._original(tensor)
        known = self.state_name(tensor) or self.arguments.label_of(tensor)
        return known or self.weight_name(internals.base_of(tensor))

    def state_of(self, tensor: Tensor) -> str | None:
        """Its name, if it is part of an optimizer's state."""
        return self.state_name(self._original(tensor))

    def saved(self) -> Operands:
        """In a backward pass, what the forward call kept of its inputs and its result."""
        node = internals.running_node()
        saved = internals.saved_tensors(node, _SAVED) if node else {}
        return [(_SAVED[name], t) for name, value in saved.items() for t in floats_in(value)]

    def _original(self, tensor: Tensor) -> Tensor:
        return self.originals.get(id(tensor), tensor)
