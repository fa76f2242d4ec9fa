"""The checks of one step, and the record of it."""

import enum
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..core.errors import describe
from ..core.journal import Step
from .history import History
from .norms import measure
from .registry import Named

_RECENT_STEPS = 6


class Subject(enum.Enum):
    LOSS = enum.auto()
    WITHHELD_LOSS = enum.auto()  # the loop's own check kept it from `backward()`, and gave up
    BUFFER = enum.auto()
    GRADIENT = enum.auto()
    PARAMETER = enum.auto()
    EXCEPTION = enum.auto()


@dataclass(frozen=True)
class Symptom:
    """What went bad. Two steps failed alike if their symptoms are equal."""

    subject: Subject
    names: tuple[str, ...] = ()  # of the bad tensors, or of the exception's class
    detail: str = field(default="", compare=False)  # the loss, or the exception

    def __str__(self) -> str:
        match self.subject:
            case Subject.LOSS:
                return f"the loss is {self.detail}"
            case Subject.WITHHELD_LOSS:
                return "its own check stopped it at a non-finite loss"
            case Subject.EXCEPTION:
                return self.detail
        noun = "the gradient of" if self.subject is Subject.GRADIENT else self.subject.name.lower()
        first, *rest = self.names
        return f"{noun} {first}{f' (and {len(rest)} more)' if rest else ''} is not finite"


@dataclass(frozen=True)
class Onset:
    """The first step that went bad."""

    step: int
    symptom: Symptom
    tensors: Sequence[Tensor] = ()  # the bad ones, in the order of the symptom's names
    error: BaseException | None = None
    scale: float = 1.0  # of the loss

    @property
    def subject(self) -> Subject:
        return self.symptom.subject


class StepChecker:
    """Checks steps, and hands each to `sink` once its update too has been checked."""

    def __init__(self, sink: Callable[[Step], None] | None = None) -> None:
        self.steps = 0
        self.updates = 0
        self.skipped_steps = 0
        self.recent: deque[Step] = deque(maxlen=_RECENT_STEPS)
        self.history = History()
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
        return _onset(self.steps - 1, Subject.PARAMETER, bad)

    def raised(self, error: BaseException) -> Onset:
        """The onset that `error` is, if a non-finite value turns out to have caused it."""
        text = "it raised " * (not isinstance(error, SystemExit)) + describe(error)[:200]
        symptom = Symptom(Subject.EXCEPTION, (type(error).__name__,), text)
        return Onset(self.steps, symptom, error=error)

    def gave_up(self, losses: Sequence[Tensor]) -> Onset:
        return Onset(self.steps, Symptom(Subject.WITHHELD_LOSS), losses)

    def record_failure(self, onset: Onset) -> None:
        """Give a step that failed before its backward pass its record too."""
        if onset.step == self.steps:
            self._record(Step(self.steps, nonfinite=True))

    def flush(self) -> None:
        if self._unsent and self._sink:
            self._sink(self.recent[-1])
        self._unsent = False

    def _record(self, step: Step) -> None:
        self.flush()
        self.recent.append(step)
        self.history.add_step(step)
        self._unsent = True
        self.steps += 1

    def _first_bad(
        self, values: list[float], loss: Tensor, gradients: Named, buffers: Named, scale: float
    ) -> Onset | None:
        if not math.isfinite(values[-1]):
            return Onset(
                self.steps, Symptom(Subject.LOSS, detail=str(values[-1])), [loss], scale=scale
            )
        if bad := _bad(buffers, values[len(gradients) : -1]):
            return _onset(self.steps, Subject.BUFFER, bad, scale)
        if bad := _bad(gradients, values[: len(gradients)]):
            if scale <= 1:
                return _onset(self.steps, Subject.GRADIENT, bad, scale)
            self.skipped_steps += 1
        return None


def _bad(tensors: Named, norms: Sequence[float]) -> Named:
    pairs = zip(tensors.items(), norms, strict=True)
    return {name: tensor for (name, tensor), norm in pairs if not math.isfinite(norm)}


def _onset(step: int, subject: Subject, bad: Named, scale: float = 1.0) -> Onset:
    return Onset(step, Symptom(subject, tuple(bad)), list(bad.values()), scale=scale)
