"""The store's runs, kept in memory and up to date, so that no click waits for a query."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from harness.core.errors import StoreError
from harness.reports.groups import Group, grouped
from harness.store.location import Location
from harness.store.model import Run
from harness.store.reader import Curves, Reader

_CACHED_CURVES = 1000
_REST = 4  # times as long as the last reading took, so that a large store is not hammered


@dataclass(frozen=True)
class Contents:
    version: int = 0
    groups: list[Group] = field(default_factory=list)
    trouble: StoreError | None = None
    _reader: Reader | None = None
    _curves: Callable[[Run], Curves] | None = None

    @property
    def reader(self) -> Reader:
        assert self._reader
        return self._reader

    def curves(self, run: Run) -> Curves:
        assert self._curves
        return self._curves(run)


class LiveStore:
    def __init__(self, location: Location) -> None:
        self.location = location
        self.contents = Contents()
        self._runs: dict[object, Run] = {}
        self._stamp: object = None
        self._due = 0.0
        self._lock = threading.Lock()

    def refresh_soon(self) -> None:
        if time.monotonic() > self._due and not self._lock.locked():
            threading.Thread(target=self.refresh, daemon=True).start()

    def refresh(self) -> None:
        with self._lock:
            started, stamp = time.monotonic(), self._file_stamp()
            if stamp and stamp == self._stamp:
                return
            try:
                self._read()
                self._stamp = stamp
            except StoreError as error:
                if str(error) != str(self.contents.trouble):
                    self._publish(replace(self.contents, trouble=error))
            self._due = time.monotonic() + _REST * (time.monotonic() - started)

    def _read(self) -> None:
        contents = self.contents
        if contents._reader is None:
            reader = Reader(self.location)
            contents = replace(
                contents, _reader=reader, _curves=lru_cache(_CACHED_CURVES)(reader.curves)
            )
        found = {(r.id, r.steps, r.outcome, r.requested): r for r in contents.reader.runs()}
        if found.keys() != self._runs.keys() or contents.trouble or contents is not self.contents:
            # A run that has not changed stays the same object, and so keeps its cached curves.
            self._runs = {state: self._runs.get(state, run) for state, run in found.items()}
            self._publish(replace(contents, groups=grouped(self._runs.values()), trouble=None))

    def _publish(self, contents: Contents) -> None:
        self.contents = replace(contents, version=contents.version + 1)

    def _file_stamp(self) -> object:
        file = self.location.file
        if not (file and file.exists()):
            return None
        files = [path for path in (file, file.with_name(f"{file.name}-wal")) if path.exists()]
        return [(path.stat().st_mtime_ns, path.stat().st_size) for path in files]
