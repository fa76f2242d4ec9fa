"""Runs on their way to the store.

A run writes only to its own folder, an entry. So training never waits for MLflow, and what has
ended survives a kill or a server that is down.
"""

import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ..core import artifacts, records
from ..core.runs import RunResult, RunSpec

_LABEL, _RESULT, _LOCK = "label.json", "result.json", "lock"


@dataclass(frozen=True)
class Label:
    spec: RunSpec
    started: int  # milliseconds since the epoch
    provenance: dict[str, str]


class OutboxEntry:
    """A run's folder. Its lock shows that a living sweep is looking after it."""

    def __init__(self, folder: Path, label: Label, lock: FileLock, is_recovered: bool) -> None:
        self.folder, self.label, self._lock = folder, label, lock
        self._result: RunResult | None = None
        # What the store has of it, where that is known:
        self.run_id: str | None = None
        self.steps_sent = 0
        self.may_be_stored = is_recovered

    @staticmethod
    def create(outbox: Path, spec: RunSpec, provenance: dict[str, str]) -> "OutboxEntry":
        folder = outbox / uuid.uuid4().hex
        (folder / artifacts.FOLDER).mkdir(parents=True)
        lock = _lock(folder)
        label = Label(spec, int(time.time() * 1000), provenance)
        records.save(label, folder / _LABEL)  # last, since others pass over a folder without one
        return OutboxEntry(folder, label, lock, is_recovered=False)

    def result(self) -> RunResult | None:
        """How the run ended, if it has. The answer outlasts the folder."""
        if self._result is None:
            with suppress(FileNotFoundError):
                self._result = records.load(RunResult, self.folder / _RESULT)
        return self._result

    def ended_at(self) -> int:
        return int((self.folder / _RESULT).stat().st_mtime * 1000)

    def end(self, result: RunResult) -> RunResult:
        """Give the run `result`, unless it has already ended by itself."""
        if own := self.result():
            return own
        write_result(self.folder, result)
        return result

    def discard(self) -> None:
        (self.folder / _LABEL).unlink()
        shutil.rmtree(self.folder, ignore_errors=True)
        self.release()

    def release(self) -> None:
        """Leave it to the next sweep."""
        self._lock.release()


def write_result(folder: Path, result: RunResult) -> None:
    records.save(result, folder / _RESULT)


def abandoned(outbox: Path) -> Iterator[OutboxEntry]:
    """Take over the entries of sweeps that are gone."""
    for file in sorted(outbox.glob(f"*/{_LABEL}")):
        try:
            lock = _lock(file.parent)
            entry = OutboxEntry(file.parent, records.load(Label, file), lock, is_recovered=True)
            entry.end(RunResult("interrupted"))
        except (Timeout, FileNotFoundError):  # its sweep is alive, or has just delivered it
            continue
        except ValueError:  # torn by a power cut; the run counts as not made
            shutil.rmtree(file.parent, ignore_errors=True)
            continue
        yield entry


def count_waiting(outbox: Path) -> int:
    """How many ended runs the store does not have yet."""
    return len(list(outbox.glob(f"*/{_RESULT}")))


def _lock(folder: Path) -> FileLock:
    lock = FileLock(folder / _LOCK, thread_local=False)
    lock.acquire(blocking=False)
    return lock
