"""The ends of a script that unwind no stack: `os._exit`, and a failure in one of its forks."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ...instrument.patches import Patch, intercepted

_FORK_HAS_FAILED = signal.SIGUSR2
_exit = os._exit


class ScriptProcess:
    def __init__(self) -> None:
        self._main = os.getpid()

    @property
    def is_fork(self) -> bool:
        return os.getpid() != self._main

    @contextmanager
    def intercepting_exit(self, before_exit: Callable[[int], None]) -> Iterator[None]:
        def exit_outright(_: object, status: int) -> NoReturn:
            if not self.is_fork:
                before_exit(status)
            _exit(status)

        signal.signal(_FORK_HAS_FAILED, lambda *_: self.end())
        with intercepted([Patch(os, "_exit")], exit_outright):
            yield

    def end(self) -> NoReturn:
        """End the whole script, since any part of it may be waiting for this process."""
        with suppress(OSError, RuntimeError, ValueError):  # closed, or interrupted in a write
            sys.stdout.flush()
        if self.is_fork:
            with suppress(ProcessLookupError):
                os.kill(self._main, _FORK_HAS_FAILED)
        else:
            for child in multiprocessing.active_children():
                child.kill()
        _exit(0)
