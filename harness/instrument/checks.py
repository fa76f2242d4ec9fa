"""The checks of one step, and the record of it."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from ..core.errors import describe
from ..core.journal import Step
from .norms import measure
from .registry import Named

_RECENT_STEPS = 6


@dataclass(frozen=True)
class Onset:
    """The first thing that went bad."""

    step: int
    what: Literal["loss", "buffer", "gradient", "parameter", "exception"]
    symptom: str
    tensors: Sequence[Tensor] = ()
    error: BaseException | None = None


class StepChecker:
    """Checks steps, and hands each to `sink` once its update too has been checked."""

    def __init__(self, sink: Callable[[Step], None] | None = None) -> None:
        self.steps = 0
        self.updates = 0
        self.skipped_steps = 0
        self.recent: deque[Step] = deque(maxlen=_RECENT_STEPS)
        self._sink = sink
        self._unsent = False

    def after_backward(
        self,
        loss: Tensor,
        gradients: Named,
        buffers: Named,
        scale: float = 1.0,
        other_gradients: Named | None = None,
        earlier_weights: Named | None = None,
    ) -> Onset | None:
        """Check and record a step. `other_gradients` are checked, but are no part of the norm.

        While the loss `scale` is above 1, a bad gradient only makes the scaler skip the step. If
        anything is bad and so are the `earlier_weights`, the step before is the one that failed.
        """
        every = {**gradients, **other_gradients} if other_gradients else gradients
        values = measure([*every.values(), *buffers.values()], loss)
        norms = values[: len(gradients)]
        if scale != 1:
            norms = [norm / scale for norm in norms] if scale else [math.nan] * len(norms)
        onset = None
        if not math.isfinite(sum(values)):
            if earlier_weights and (onset := self.after_update(earlier_weights)):
                return onset
            onset = self._first_bad(values, loss, every, buffers, scale)
        total = math.nan if math.isnan(sum(norms)) else math.hypot(*norms)
        self._record(Step(self.steps, values[-1], total, onset is not None, [*gradients], norms))
        return onset

    def after_update(self, weights: Named) -> Onset | None:
        """Check the weights that the last step left."""
        norms = measure(list(weights.values()))
        if math.isfinite(sum(norms)) or not (bad := _bad(weights, norms)):
            return None
        self.recent[-1] = self.recent[-1]._replace(nonfinite=True)
        return _onset(self.steps - 1, "parameter", "parameter", bad)

    def raised(self, error: BaseException) -> Onset:
        """The onset that `error` is, if a non-finite value turns out to have caused it."""
        symptom = "it raised " * (not isinstance(error, SystemExit)) + describe(error)[:200]
        return Onset(self.steps, "exception", symptom, error=error)

    def gave_up(self, losses: Sequence[Tensor]) -> Onset:
        """Record a step at which the loop's own check ended training."""
        onset = Onset(self.steps, "loss", "its own check stopped it at a non-finite loss", losses)
        self.record_unfinished_step()
        return onset

    def record_unfinished_step(self) -> None:
        self._record(Step(self.steps, nonfinite=True))

    def flush(self) -> None:
        if self._unsent and self._sink:
            self._sink(self.recent[-1])
        self._unsent = False

    def _record(self, step: Step) -> None:
        self.flush()
        self.recent.append(step)
        self._unsent = True
        self.steps += 1

    def _first_bad(
        self, values: list[float], loss: Tensor, gradients: Named, buffers: Named, scale: float
    ) -> Onset | None:
        if not math.isfinite(values[-1]):
            return Onset(self.steps, "loss", f"the loss is {values[-1]}", [loss])
        if bad := _bad(buffers, values[len(gradients) : -1]):
            return _onset(self.steps, "buffer", "buffer", bad)
        if bad := _bad(gradients, values[: len(gradients)]):
            if scale <= 1:
                return _onset(self.steps, "gradient", "the gradient of", bad)
            self.skipped_steps += 1
        return None


def _bad(tensors: Named, norms: Sequence[float]) -> Named:
    pairs = zip(tensors.items(), norms, strict=True)
    return {name: tensor for (name, tensor), norm in pairs if not math.isfinite(norm)}


def _onset(
    step: int, what: Literal["buffer", "gradient", "parameter"], noun: str, bad: Named
) -> Onset:
    first, *rest = bad
    more = f" (and {len(rest)} more)" if rest else ""
    return Onset(step, what, f"{noun} {first}{more} is not finite", list(bad.values()))
