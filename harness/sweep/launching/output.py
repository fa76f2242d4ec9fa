"""Where the output of users' code goes."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class LimitedOutput:
    """A file that keeps the start and the end of what is written, `megabytes` in all."""

    def __init__(self, file: Path, megabytes: float) -> None:
        self._file = file.open("wb", buffering=0)
        self._half = int(min(megabytes * 1e6 / 2, sys.maxsize))
        self._tail, self._total = bytearray(), 0

    def __enter__(self) -> "LimitedOutput":
        return self

    def __exit__(self, *exception: object) -> None:
        with self._file:
            if (lost := self._total - 2 * self._half) > 0:
                self._put(f"\n[{lost:,} bytes are left out here: see max_output_mb]\n".encode())
            self._put(self._tail)

    def write(self, chunk: bytes) -> None:
        room = max(0, self._half - self._total)
        self._total += len(chunk)
        self._put(chunk[:room])
        self._tail += chunk[room:]
        del self._tail[: max(0, len(self._tail) - self._half)]

    def _put(self, content: bytes | bytearray) -> None:
        with suppress(OSError):  # a full disk, which the run may yet survive
            self._file.write(content)


@contextmanager
def silenced() -> Iterator[None]:
    """Drop all output, that of C code and child processes too."""
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    with open(os.devnull, "wb") as sink:
        for descriptor in saved:
            os.dup2(sink.fileno(), descriptor)
    try:
        yield
    finally:
        flush_streams()
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):  # users' code may have closed or replaced it
            stream.flush()
