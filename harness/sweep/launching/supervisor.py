"""Handing runs to workers, and seeing each to an end whatever happens to its worker."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ...core.errors import describe
from ...core.journal import ONSET, count_rows
from ...core.runs import RunResult, RunSpec
from ...store.location import Location
from ...store.outbox import OutboxEntry
from ...store.uploader import Uploader
from .devices import Slot
from .job import perform
from .workers import Worker

_TICK_SECONDS = 0.25
_LIMITS_WITH_DIAGNOSIS = 10


class Listener(Protocol):
    def warn(self, message: str) -> None: ...
    def starting(self, runs: int, skipped: int, location: Location) -> None: ...
    def running(self, steps: Sequence[tuple[RunSpec, int]], trouble: str | None) -> None: ...
    def ended(self, spec: RunSpec, result: RunResult) -> None: ...


@dataclass(frozen=True)
class _Assignment:
    worker: Worker
    entry: OutboxEntry
    future: Future[None]
    started: float


@dataclass(frozen=True)
class Supervisor:
    outbox: Path
    uploader: Uploader
    provenance: dict[str, str]
    time_limit: float | None
    listener: Listener | None = None

    def run(self, specs: Sequence[RunSpec], slots: Sequence[Slot]) -> list[RunResult]:
        """Make the runs. A free worker takes the next one, and a dead one is replaced."""
        waiting, free = deque(specs), deque(slots)
        idle: list[Worker] = []
        busy: list[_Assignment] = []
        results: dict[object, RunResult] = {}
        try:
            while waiting or busy:
                while waiting and (idle or free):
                    idle = idle or [Worker(free.popleft())]
                    busy.append(self._assign(idle[-1], waiting.popleft()))
                    idle.pop()
                wait([job.future for job in busy], _TICK_SECONDS, FIRST_COMPLETED)
                for job in [job for job in busy if job.future.done() or self._is_overdue(job)]:
                    result = results[job.entry.label.spec.key] = self._conclude(job)
                    busy.remove(job)
                    # After an error, there is no knowing what state the process is in.
                    if result.outcome == "error" or job.future.exception():
                        job.worker.kill()
                        free.append(job.worker.slot)
                    else:
                        idle.append(job.worker)
                self._report(busy)
        finally:
            for worker in [*idle, *(job.worker for job in busy)]:
                worker.kill()
            for job in busy:
                job.entry.end(RunResult("interrupted"))
        return [results[spec.key] for spec in specs]

    def _assign(self, worker: Worker, spec: RunSpec) -> _Assignment:
        entry = OutboxEntry.create(self.outbox, spec, self.provenance)
        self.uploader.add(entry)
        try:
            future = worker.submit(perform, spec, entry.folder)
        except BrokenProcessPool as error:  # it died between two runs
            future = Future()
            future.set_exception(error)
        return _Assignment(worker, entry, future, time.monotonic())

    def _is_overdue(self, job: _Assignment) -> bool:
        if self.time_limit is None:
            return False
        # Were a diagnosis cut short, only failing runs would drop out of the count.
        limits = _LIMITS_WITH_DIAGNOSIS if (job.entry.folder / ONSET).exists() else 1
        return time.monotonic() - job.started > self.time_limit * limits

    def _conclude(self, job: _Assignment) -> RunResult:
        reason = ""
        if not job.future.done():
            job.worker.kill()
            reason = f"it passed the time limit of {self.time_limit:g} s"
        elif isinstance(error := job.future.exception(), BrokenProcessPool):
            reason = f"its worker {job.worker.kill()}"
        elif error:
            reason = describe(error)
        result = job.entry.end(RunResult("error", reason=reason))
        if self.listener:
            self.listener.ended(job.entry.label.spec, result)
        return result

    def _report(self, busy: Sequence[_Assignment]) -> None:
        if self.listener:
            steps = [(job.entry.label.spec, count_rows(job.entry.folder)) for job in busy]
            trouble = self.uploader.trouble
            self.listener.running(steps, str(trouble) if trouble else None)
