"""Watching someone else's loop, and tracing it from a given step on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from torch import Tensor

from ..core.diagnosis import Diagnosis, Origin
from ..core.journal import Step
from ..instrument.checks import Onset, StepChecker
from ..instrument.exceptions import may_come_from_nan
from ..instrument.registry import ModuleRegistry
from ..instrument.session import LoopWatcher
from ..tracing.attribution import suspects, untraced
from ..tracing.tracer import Tracer
from .loaders import following_workers


class Observer:
    """Calls `on_failure` with the suspects at the onset. With `trace_from=None` it only watches.

    What comes before the first step is traced too, since data and weights are made there.
    """

    def __init__(
        self,
        registry: ModuleRegistry,
        on_failure: Callable[[list[Diagnosis]], NoReturn],
        sink: Callable[[Step], None] | None,
        trace_from: int | None,
        heal: Origin | None = None,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.checker = StepChecker(sink)
        self.watcher = LoopWatcher(registry, self.checker, self._failed, self._stepped)
        self.trace_from = trace_from
        self._tracer = Tracer(registry, heal)
        self._on_failure, self._on_step = on_failure, on_step

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.checker.flush)
            stack.enter_context(self.watcher.installed())
            stack.callback(self._tracer.stop)
            if self.trace_from is not None:
                stack.enter_context(following_workers(self._tracer))
                self._tracer.start()
            yield

    @property
    def is_tracing(self) -> bool:
        return self._tracer.is_tracing

    def conclude(self, error: BaseException | None = None) -> list[Diagnosis]:
        """Look for a failure that only shows now that the loop has ended, or has raised `error`.

        Without the tracer, the diagnosis of an exception is only a suspicion.
        """
        if onset := self.watcher.check_weights():
            return self._diagnose(onset)
        if error is None or not may_come_from_nan(error):
            return []
        found = self._diagnose(self.checker.raised(error))
        if found and self.is_tracing:
            self.checker.record_unfinished_step()
        return found

    def withheld(self, losses: list[Tensor], goes_on: bool) -> None:
        """The loop has kept a bad loss from `backward()`. To skip it is no failure."""
        if goes_on:
            self.checker.skipped_steps += 1
        else:
            self._failed(self.watcher.check_weights() or self.checker.gave_up(losses))

    def _diagnose(self, onset: Onset) -> list[Diagnosis]:
        if self.is_tracing:
            return suspects(onset, self.checker, self._tracer)
        return [untraced(onset, self.checker)]

    def _failed(self, onset: Onset) -> None:
        self._on_failure(self._diagnose(onset))

    def _stepped(self) -> None:
        self._on_step()
        if self.trace_from is not None:
            self._tracer.begin_step(self.checker.steps)
            if self.checker.steps >= self.trace_from:
                self._tracer.start()
            else:
                self._tracer.stop()
