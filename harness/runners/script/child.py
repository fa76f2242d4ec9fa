"""The process in which a script runs."""

import builtins
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import NoReturn

from torch import Tensor

from ...core import records
from ...core.diagnosis import Diagnosis
from ...core.errors import describe
from ...core.files import is_engine
from ...core.journal import Journal, Step, read_rows
from ...instrument.discovery import discovering_modules
from ...instrument.exceptions import may_come_from_nan
from ...instrument.registry import ModuleRegistry
from ...replay.loop import Observer
from ...tracing.eager import eagerly
from ..provenance import runtime_provenance
from . import score
from .entropy import repeatable
from .guards import compile_guarded
from .protocol import Answer, Request


class _Stop(BaseException):
    """Unwinds the script, past its `except Exception`."""


class _Session:
    def __init__(self, request: Request, answer_file: Path) -> None:
        self._request, self._answer_file = request, answer_file
        self._journal: Journal | None = None
        self._suspects: list[Diagnosis] = []
        self._stopped = self._compiled = False
        self._diverged_at: int | None = None
        self._own_seeds: list[int | None] = []
        self._stack = ExitStack()
        self._registry = ModuleRegistry()
        self._observer = Observer(
            self._registry,
            self._stop,
            self._record,
            request.trace_from,
            request.heal,
            self._stepped,
        )

    def run(self) -> None:
        request, stack = self._request, self._stack
        if request.journal:
            artifacts = Path(request.artifacts) if request.artifacts else None
            self._journal = stack.enter_context(Journal(Path(request.journal), artifacts))
        self._own_seeds = stack.enter_context(repeatable(request.seed, request.own_seeds))
        stack.enter_context(eagerly(self._note_compiling))
        stack.enter_context(discovering_modules(self._registry))
        stack.enter_context(self._observer.installed())
        crash: BaseException | None = None
        try:
            _run_as_main(request.script, request.args, self._observer.withheld)
        except _Stop:
            pass
        except SystemExit as stop:
            # Hydra, for one, prints an exception and then exits.
            crash = (stop.__context__ or stop) if stop.code or may_come_from_nan(stop) else None
        except Exception as error:
            crash = error
        if not self._stopped:
            self._suspects = self._observer.conclude(crash)
        # An exception that watching alone suspects stays a crash until the tracer confirms it.
        is_explained = self._stopped or (self._suspects and self._observer.is_tracing)
        self._answer(None if is_explained else crash)

    def _answer(self, crash: BaseException | None) -> None:
        self._stack.close()
        answer = Answer(
            steps=self._observer.checker.steps,
            suspects=tuple(self._suspects),
            crash=describe(crash) if crash else None,
            traceback=_traceback(crash) if crash else "",
            score=score.logged[-1] if score.logged else None,
            skipped_steps=self._observer.checker.skipped_steps,
            compiled=self._compiled,
            diverged_at=self._diverged_at,
            own_seeds=tuple(self._own_seeds),
            provenance=runtime_provenance(),
        )
        records.save(answer, self._answer_file)

    def _note_compiling(self) -> None:
        self._compiled = True

    def _record(self, step: Step) -> None:
        if self._journal and not (self._stopped and step.step > self._last_step):
            self._journal.write(step)

    def _stepped(self) -> None:
        request, latest = self._request, self._observer.checker.recent[-1]
        if self._stopped or (request.stop_after is not None and latest.step > request.stop_after):
            self._stop([])
        if request.repeats and self._diverged_at is None:
            before = read_rows(Path(request.repeats), latest.step, most=1)
            if not before or before[0].loss != latest.loss:
                # The failure may now come at any step, so trace them all.
                self._diverged_at, self._observer.trace_from = latest.step, 0

    def _stop(self, suspects: list[Diagnosis]) -> NoReturn:
        if self._stopped:  # the script swallowed the first attempt
            self._answer(None)
            sys.stdout.flush()
            os._exit(0)
        self._stopped, self._suspects = True, suspects
        self._last_step = self._observer.checker.steps - 1
        raise _Stop


def _run_as_main(
    script: str, args: tuple[str, ...], on_bad_loss: Callable[[list[Tensor], bool], None]
) -> None:
    """Do as `python script args` does."""
    path = os.path.abspath(script)
    loader = SourceFileLoader("__main__", path)
    module = ModuleType("__main__")
    vars(module).update(__file__=path, __loader__=loader, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = module
    sys.argv = [script, *args]
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    exec(compile_guarded(loader.get_data(path), path, on_bad_loss), vars(module))


def _traceback(crash: BaseException) -> str:
    """The traceback as the script alone would have shown it."""
    if isinstance(crash, SystemExit):
        return ""
    shown = traceback.TracebackException.from_exception(crash)
    shown.stack[:] = [frame for frame in shown.stack if not is_engine(frame.filename)]
    return "".join(shown.format())


def main() -> None:
    request_file, answer_file = map(Path, sys.argv[1:])
    _Session(records.load(Request, request_file), answer_file).run()
