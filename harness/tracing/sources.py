"""Where a finite value came from that broke an op: its 0, its negative or its huge operand."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .kernel_calls import lines_up
from .ops import Op
from .values import Values, as_real, rows_of

# Their results are 0, or negative, only where enough of their operands' elements are.
_ADDING_UP = {"sum", "mean", "cumsum", "linalg_vector_norm", "norm", "scatter_add", "index_add"}


class Sign(enum.Enum):
    ZERO = enum.auto()
    NEGATIVE = enum.auto()
    HUGE = enum.auto()


@dataclass(frozen=True)
class Extreme:
    """The sort of value to follow."""

    sign: Sign
    least: float = 0.0  # that counts as huge

    def within(self, tensor: Tensor) -> Tensor:
        values = as_real(tensor)
        if self.sign is Sign.HUGE:
            return ((values >= self.least) | (values <= -self.least)) & values.isfinite()
        return values == 0 if self.sign is Sign.ZERO else values < 0

    def __str__(self) -> str:
        if self.sign is Sign.HUGE:
            return f"Magnitudes over {self.least:.2g} go"
        return "The 0 goes" if self.sign is Sign.ZERO else "The negative value goes"


class Sources:
    """Marks each result that holds such values with the start of their unbroken chain."""

    def __init__(self, extreme: Extreme, name_of: Callable[[Tensor], str | None]) -> None:
        self._extreme, self._name_of = extreme, name_of
        self._by_storage = WeakIdKeyDictionary()

    def behind(self, operands: Sequence[Tensor], here: str) -> str | None:
        """Where such values among `operands` came from, unless that is `here` too."""
        source = self._source_among([each for each in operands if self._holds(each)])
        return f"{self._extreme} back to {source}." if source not in (None, here) else None

    def follow(
        self, op: Op, operands: Sequence[Tensor], result: Tensor, maker: Callable[[], str]
    ) -> None:
        """Call this for each result, with the operands as they were before the op."""
        if result.numel() and (hits := self._extreme.within(result)).any():
            carriers = [each for each in operands if self._carries(op, each, result, hits)]
            self._by_storage[result.untyped_storage()] = self._source_among(carriers) or maker()

    def stand_in(self, copy: Tensor, tensor: Tensor) -> None:
        if self._holds(copy):
            self._by_storage[copy.untyped_storage()] = self._source_among([tensor], copy)

    def _holds(self, tensor: Tensor) -> bool:
        return bool(self._extreme.within(tensor).any())

    def _carries(self, op: Op, operand: Tensor, result: Tensor, hits: Tensor) -> bool:
        if op.name == "from_numpy":  # whose operand is its own result
            return False
        is_cast = op.name in ("to_copy", "mul", "sum")  # a mask's zeros pass through these
        are_floats = operand.is_floating_point() and result.is_floating_point()
        if not (are_floats or operand.dtype == result.dtype or is_cast):
            return False
        if self._extreme.sign is Sign.HUGE:
            return self._holds(operand)
        if (op.is_pointwise or op.is_listwise) and lines_up(operand.shape, result.shape):
            own = self._extreme.within(operand).to(hits.device)
            return not (hits & ~own).any()
        return (op.moves or op.name in _ADDING_UP) and self._holds(operand)

    def _source_among(self, operands: Sequence[Tensor], values: Tensor | None = None) -> str | None:
        if not operands:
            return None
        is_huge = self._extreme.sign is Sign.HUGE
        # A divisor comes last.
        chosen = max(operands, key=lambda t: Values.of(t).peak) if is_huge else operands[-1]
        known: str | None = self._by_storage.get(chosen.untyped_storage())
        return known or self._described(chosen if values is None else values, self._name_of(chosen))

    def _described(self, leaf: Tensor, name: str | None) -> str:
        """For a tensor that the replay took as it was."""
        hits = self._extreme.within(leaf)
        whole_rows = rows_of(hits.flatten(1).all(1)) if hits.ndim > 1 else ()
        rows = whole_rows or rows_of(hits)
        where = f", {'throughout' if whole_rows else 'in'} rows {list(rows)}" if rows else ""
        return f"{f'`{name}`' if name else 'an input'} ({Values.of(leaf)}){where}"
