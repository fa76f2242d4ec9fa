"""What there is to know of the running op beside its operands."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from ..instrument import internals
from .births import Cause
from .lineage import Lineage
from .locator import Locator
from .marks import Marks
from .ops import Op, Operands, floats_in

_MATCHED = (
    "The trail broke where the values were copied outside torch's ops. It was picked up again at a "
    "tensor that has the same values, so that link is likely, and not proven."
)
_SAVED = {"self": "input", "other": "second input", "result": "result"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "pow", "addcmul", "addcdiv", "lerp"}


@dataclass
class Surroundings:
    op: Op
    marks: Marks
    originals: dict[int, Tensor]  # by the id of their copies from before the op wrote to them
    last_number: Lineage
    workspaces: set[int]  # the operands, by id, that the forward kernel kept for this one
    locator: Locator

    def lineage_of(self, value: Any) -> Lineage:
        """The past of a tensor or a number."""
        if isinstance(value, Tensor):
            return self.marks.of(self._original(value)) or self._lineage_of_twin(value)
        # It may have left torch through .item(). But an infinity that only fills is a mask.
        is_computed = math.isnan(abs(value)) or self.op.name in _ARITHMETIC
        return self.last_number if is_computed else ()

    def label_of(self, tensor: Tensor) -> str | None:
        return self.locator.label_of(self._original(tensor))

    def state_of(self, tensor: Tensor) -> str | None:
        """Its name, if it is part of an optimizer's state."""
        name: str | None = self.locator.state_names.get(self._original(tensor))
        return name

    def saved(self) -> Operands:
        """In a backward pass, what the forward call kept of its inputs and its result."""
        node = internals.running_node()
        saved = internals.saved_tensors(node, _SAVED) if node else {}
        return [(_SAVED[name], t) for name, value in saved.items() for t in floats_in(value)]

    def _lineage_of_twin(self, tensor: Tensor) -> Lineage:
        """For a copy that no op made, as by `deepcopy`, pickle or safetensors."""
        is_from_numpy = self.op.name == "from_numpy"
        if is_from_numpy and not tensor.isfinite().any():  # there is nothing to know it by
            return ()
        causes = (Cause.COMPUTED,) if is_from_numpy else (Cause.COMPUTED, Cause.ENTERED)
        return tuple(
            replace(trail, birth=replace(trail.birth, doubt=_MATCHED))
            for trail in self.marks.of_twin(tensor)
            if trail.birth.cause in causes and not trail.birth.is_first_use
        )

    def _original(self, tensor: Tensor) -> Tensor:
        return self.originals.get(id(tensor), tensor)
