"""Diagnosing the failures of a loop that is not ours, from the run in which they happen."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..core.journal import Step
from ..instrument import internals
from ..instrument.checks import Onset, StepChecker
from ..instrument.entries import Entry
from ..instrument.objects import tensors_in
from ..instrument.recorder import Recorder
from ..instrument.registry import ModuleRegistry
from ..instrument.session import Failure, Session
from ..instrument.slicing import are_bad
from ..tracing.attribution import untraced
from ..tracing.lineage import Lineage
from ..tracing.tracer import Tracer
from .diagnose import Finding, diagnose, diagnose_traced
from .loaders import Fetch, Marked, following_workers, marks_in
from .recorded_step import RecordedStep
from .survivors import Survivors


class LoopDiagnoser:
    """Watches a loop, and calls `on_failure` with what it finds. If that returns, the loop goes on.

    From step `trace_from` on, steps are traced as they run, and not recorded. `how_to_trace` gives
    the advice for a failure that needs this, from the step to start at.
    """

    def __init__(
        self,
        registry: ModuleRegistry,
        on_failure: Callable[[Finding, Onset], None],
        how_to_trace: Callable[[int], str],
        sink: Callable[[Step], None] | None = None,
        trace_from: int | None = None,
        on_onset: Callable[[Onset], None] = lambda _: None,
    ) -> None:
        self.checker = StepChecker(sink)
        self._recorder = Recorder(self._trace_survivors)
        self.session = Session(registry, self.checker, self._recorder, self)
        self._registry, self._trace_from = registry, trace_from
        self._on_failure, self._how_to_trace, self._on_onset = on_failure, how_to_trace, on_onset
        self._survivors = Survivors(registry)
        self._tracer: Tracer | None = None
        self._stack = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with self._stack:
            self._stack.enter_context(self.session.installed())
            self._stack.enter_context(following_workers(self._fetch_in_worker, self._receive))
            self.stepped()
            yield

    def conclude(self, error: BaseException | None = None) -> None:
        """Look for a failure that only shows now that the loop has ended, or has raised `error`."""
        if failure := self.session.find_last_failure(error):
            self.failed(failure)

    def failed(self, failure: Failure) -> None:
        self._on_onset(failure.onset)
        if self._tracer:
            finding = diagnose_traced(failure.onset, self.checker, self._tracer)
        else:
            finding = self._replay(failure)
        if finding:
            self.checker.record_failure(failure.onset)
            self._on_failure(self._advised(finding, failure.onset), failure.onset)

    def stepped(self) -> None:
        if (
            self._tracer is None
            and self._trace_from is not None
            and self.checker.steps >= self._trace_from
        ):
            self._recorder.unrecorded(self._recorder.tape.flush)
            self._recorder.stop()
            self._tracer = Tracer(self._registry)
            self._tracer.marks = self._survivors.marks.still_true()
            self._stack.enter_context(self._tracer.tracing(outlasts_caller=True))
        if self._tracer:
            self._tracer.begin_step(self.checker.steps)

    def _replay(self, failure: Failure) -> Finding | None:
        step = RecordedStep(failure, self._recorder.tape, self._registry, self._survivors.marks)
        with self._recorder.replaying():
            return diagnose(step, failure.onset, self.checker, self._registry)

    def _advised(self, finding: Finding, onset: Onset) -> Finding:
        """Where tracing more could find what this has not, say how."""
        diagnosis, is_older = finding.diagnosis, finding.birth and finding.birth.is_first_use
        if self._trace_from == 0 or (diagnosis.origin and not is_older):
            return finding
        if not is_older:
            start = 0 if self._tracer else max(0, onset.step - 2)
            return replace(finding, diagnosis=diagnosis.noting(self._how_to_trace(start)))
        # To blame the first use would be to name a wrong line.
        unknown = replace(untraced(onset, self.checker), bad_input=diagnosis.bad_input).noting(
            "The value was already bad when the step first used it, and its making was not seen.",
            self._how_to_trace(0),
        )
        return Finding(unknown, batch=finding.batch)

    def _trace_survivors(self, entries: list[Entry], makers: set[Entry], memory: set[int]) -> None:
        with self._recorder.replaying():
            self._survivors.trace(entries, makers, memory)

    def _fetch_in_worker(self, fetch: Fetch) -> tuple[Any, Marked]:
        if self._tracer:
            return (batch := fetch()), marks_in(batch, self._tracer.marks.of)
        self._recorder.leave_inherited_tape()
        batch, tape = fetch(), self._recorder.tape
        with internals.unobserved():
            is_bad = any(are_bad(tensors_in(batch)))
        self._recorder.unrecorded(tape.flush if is_bad else tape.clear)
        return batch, marks_in(batch, self._survivors.marks.of) if is_bad else []

    def _receive(self, tensor: Tensor, lineage: Lineage) -> None:
        (self._tracer.marks.write if self._tracer else self._survivors.marks.keep)(tensor, lineage)
