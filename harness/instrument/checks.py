"""The checks of one step, and the record of it."""

import enum
import math
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from ..core.errors import describe
from ..core.journal import Step
from . import vitals
from .damage import Damage
from .history import History
from .ranks import measure_whole
from .registry import Named

_RECENT_STEPS = 6
_MOST_HELD = 256  # steps


class Subject(enum.Enum):
    LOSS = enum.auto()
    WITHHELD_LOSS = enum.auto()  # the loop's own check kept it from `backward()`
    OUTPUT = enum.auto()  # of a model or a loss function, outside training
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
            case Subject.OUTPUT:
                return f"{self.detail} is not finite"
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
        self.recent: deque[Step] = deque(maxlen=_RECENT_STEPS)
        self.history = History()
        self.damage = Damage(self.history.rates)
        self.is_holding = False  # the records back, while they may yet change
        self._sink = sink
        self._unsent: list[Step] = []

    @property
    def skipped_steps(self) -> int:
        return self.damage.skips.counts.total()

    def after_backward(
        self,
        loss: Tensor | None,
        gradients: Named,
        buffers: Named,
        scale: Tensor | float = 1.0,
        other_gradients: Named | None = None,
        earlier_weights: Named | None = None,
        site: Hashable = None,
    ) -> Onset | None:
        """Check and record a step. `other_gradients` are checked, but are no part of the norm.

        A bad gradient may yet be dropped, so its step counts as failed only by `record_failure`. If
        anything is bad and so are the `earlier_weights`, the step before is the one that failed.
        The `site` of the call helps to tell a run's losses apart.
        """
        every = {**gradients, **other_gradients} if other_gradients else gradients
        extra = [scale] if isinstance(scale, Tensor) else []  # read in the same GPU sync
        values = measure_whole([*every.values(), *buffers.values(), *extra], loss)
        scale = values.pop(len(every) + len(buffers)) if isinstance(scale, Tensor) else scale
        norms = values[: len(gradients)]
        if scale != 1:
            norms = [norm / scale for norm in norms] if scale else [math.nan] * len(norms)
        onset = None
        if not math.isfinite(sum(values)):
            if earlier_weights and (onset := self.after_update(earlier_weights)):
                return onset
            onset = self._first_bad(values, loss, every, buffers, scale)
        total = math.nan if math.isnan(sum(norms)) else math.hypot(*norms)
        has_failed = onset is not None and onset.subject is not Subject.GRADIENT
        layers, value = [*gradients], math.nan if loss is None else values[-1]
        self._record(step := Step(self.steps, value, total, has_failed, layers, norms))
        self.damage.after_backward((site, *layers[:1]), step, loss)
        for log in vitals.logs:
            log.after_backward(self, step, gradients, scale)
        return onset

    def after_update(self, weights: Named) -> Onset | None:
        """Check the weights that the last step left."""
        norms = measure_whole(list(weights.values()))
        for log in vitals.logs:
            log.after_update(self, weights, norms)
        if math.isfinite(sum(norms)) or not (bad := _bad(weights, norms)):
            return None
        self._mark_failed(self.steps - 1)
        return _onset(self.steps - 1, Subject.PARAMETER, bad)

    def raised(self, error: BaseException) -> Onset:
        """The onset that `error` is, if a non-finite value turns out to have caused it."""
        text = "it raised " * (not isinstance(error, SystemExit)) + describe(error)[:200]
        symptom = Symptom(Subject.EXCEPTION, (type(error).__name__,), text)
        return Onset(self.steps, symptom, error=error)

    def check_ahead(self, loss: Tensor, gradients: Named) -> Onset | None:
        """Check a part of the coming step, without recording it."""
        return self._first_bad(measure_whole([*gradients.values()], loss), loss, gradients, {}, 1.0)

    def record_failure(self, onset: Onset) -> None:
        """A step that failed before its backward pass gets its record too."""
        if onset.step == self.steps:
            self._record(Step(self.steps))
        self._mark_failed(onset.step)

    def count_anew(self) -> None:
        """What were taken for steps were none. Once some have been sent, the count goes on."""
        if len(self._unsent) == self.steps:
            self.steps = self.updates = 0
            self.recent.clear()
            self.history.forget_steps()
            self._unsent.clear()

    def flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if self._sink:
            for step in unsent:
                self._sink(step)

    def _record(self, step: Step) -> None:
        if not self.is_holding or len(self._unsent) == _MOST_HELD:
            self.flush()
        self.recent.append(step)
        self.history.add_step(step)
        self._unsent.append(step)
        self.steps += 1

    def _mark_failed(self, number: int) -> None:
        for steps in (self.recent, self._unsent):
            for index, step in enumerate(list(steps)):
                if step.step == number:
                    steps[index] = step._replace(nonfinite=True)

    def _first_bad(
        self,
        values: list[float],
        loss: Tensor | None,
        gradients: Named,
        buffers: Named,
        scale: float,
    ) -> Onset | None:
        if loss is not None and not math.isfinite(values[-1]):
            return Onset(
                self.steps, Symptom(Subject.LOSS, detail=str(values[-1])), [loss], scale=scale
            )
        if bad := _bad(buffers, values[len(gradients) :][: len(buffers)]):
            return _onset(self.steps, Subject.BUFFER, bad, scale)
        if bad := _bad(gradients, values[: len(gradients)]):
            return _onset(self.steps, Subject.GRADIENT, bad, scale)
        return None


def find_bad(tensors: Named) -> Named:
    return _bad(tensors, measure_whole(list(tensors.values())))


def _bad(tensors: Named, norms: Sequence[float]) -> Named:
    pairs = zip(tensors.items(), norms, strict=True)
    return {name: tensor for (name, tensor), norm in pairs if not math.isfinite(norm)}


def _onset(step: int, subject: Subject, bad: Named, scale: float = 1.0) -> Onset:
    return Onset(step, Symptom(subject, tuple(bad)), list(bad.values()), scale=scale)
