"""Watching someone else's loop, and tracing it from a given step on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from torch import Tensor

from ..diagnosis import Diagnosis, Origin
from ..journal import Step
from ..watching.exceptions import may_come_from_nan
from ..watching.loop import LoopWatcher
from ..watching.monitor import Monitor, Onset
from ..watching.roster import Roster
from .loaders import following_workers
from .tracer import Tracer
from .verdict import suspects, untraced


class Observer:
    """Calls `on_failure` with the suspects at the onset. With `trace_from=None` it only watches.

    What comes before the first step is traced too, since data and weights are made there.
    """

    def __init__(
        self,
        roster: Roster,
        on_failure: Callable[[list[Diagnosis]], NoReturn],
        sink: Callable[[Step], None] | None,
        trace_from: int | None,
        heal: Origin | None = None,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        self.monitor = Monitor(sink)
        self.watcher = LoopWatcher(roster, self.monitor, self._failed, self._stepped)
        self.trace_from = trace_from
        self._tracer = Tracer(roster, heal)
        self._on_failure, self._on_step = on_failure, on_step

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self.monitor.flush)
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
        found = self._diagnose(self.monitor.raised(error))
        if found and self.is_tracing:
            self.monitor.record_unfinished_step()
        return found

    def withheld(self, losses: list[Tensor], goes_on: bool) -> None:
        """The loop has kept a bad loss from `backward()`. To skip it is no failure."""
        if goes_on:
            self.monitor.skipped_steps += 1
        else:
            self._failed(self.watcher.check_weights() or self.monitor.gave_up(losses))

    def _diagnose(self, onset: Onset) -> list[Diagnosis]:
        if self.is_tracing:
            return suspects(onset, self.monitor, self._tracer)
        return [untraced(onset, self.monitor)]

    def _failed(self, onset: Onset) -> None:
        self._on_failure(self._diagnose(onset))

    def _stepped(self) -> None:
        self._on_step()
        if self.trace_from is not None:
            self._tracer.begin_step(self.monitor.steps)
            if self.monitor.steps >= self.trace_from:
                self._tracer.start()
            else:
                self._tracer.stop()
