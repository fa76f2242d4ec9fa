"""An origin's op, dtype and argument, as the words and code that advice is made of."""

import ast
import math
from dataclasses import dataclass

import torch

from .births import Birth
from .course import Course
from .kinds import BOUNDED, LOGS, POWERS, argument_of
from .ops import is_whole_call
from .values import dtype_name

_HALVES = torch.float16, torch.bfloat16


@dataclass(frozen=True)
class Phrases:
    """What advice can say of one birth."""

    birth: Birth
    course: Course

    @property
    def op(self) -> str:
        return self.birth.moment.site.op

    @property
    def is_derivative(self) -> bool:
        return self.birth.moment.phase == "backward"

    @property
    def is_composite(self) -> bool:
        """Whether the operands are ones that torch made within the user's call."""
        if self.is_derivative:
            return self.op not in {*LOGS, *BOUNDED, *POWERS, "div", "reciprocal", "mul", "exp"}
        return not is_whole_call(self.birth.moment.kernel, self.op)

    @property
    def function(self) -> str:
        """The one whose argument was out of range."""
        return self.op if self.is_derivative else self.birth.moment.kernel

    @property
    def domain(self) -> tuple[float, float]:
        return LOGS.get(self.function) or BOUNDED.get(self.function) or (0, math.inf)

    @property
    def dtype(self) -> str:
        return dtype_name(self.birth.whole.dtype)

    @property
    def limits(self) -> torch.finfo:
        return torch.finfo(self.birth.whole.dtype)

    @property
    def is_half(self) -> bool:
        return self.birth.whole.dtype in _HALVES

    @property
    def tiny(self) -> str:
        """An epsilon that the dtype can hold, and whose reciprocal it can."""
        return "1e-4" if self.birth.whole.dtype is torch.float16 else "1e-8"

    @property
    def value(self) -> float | None:
        argument = argument_of(self.birth)
        return argument.value if argument else None

    @property
    def x(self) -> str:
        """The argument, as something to call a method on."""
        argument = argument_of(self.birth)
        label = self.birth.background.label if self.is_derivative else argument and argument.label
        return _as_receiver(label) if label else "x"

    def is_at(self, otherwise: str) -> str:
        return otherwise if self.value is None else f"{self.value:.6g}"

    def clamped(self) -> str:
        """The argument, kept just inside the function's domain."""
        low, high = self.domain
        bounds = [f"min={low:g} + 1e-6" if low else f"min={self.tiny}"]
        bounds += [f"max={high:g} - 1e-6"] * math.isfinite(high)
        widened = ".float()" * (self.is_half and (low != 0 or math.isfinite(high)))
        return f"`{self.x}{widened}.clamp({', '.join(bounds)})`"

    def rounding(self) -> str:
        """How a guard near 1 is lost."""
        if not (self.is_half and abs(self.value or 0) == 1):
            return ""
        return (
            f" In {self.dtype}, all within {self.limits.eps / 4:.1g} of 1 rounds to 1, even a "
            "guard such as 1 - 1e-6. So use float32 from before the guard, outside autocast."
        )


def _as_receiver(label: str) -> str:
    try:
        node = ast.parse(label, mode="eval").body
    except SyntaxError:  # the name of a weight, such as 0.bias
        return label
    is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    return label if is_atom else f"({label})"
