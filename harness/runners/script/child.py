"""The process in which a script runs."""

import sys
import traceback
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from ...core import records
from ...core.diagnosis import Diagnosis
from ...core.errors import UsageError, describe
from ...core.files import is_engine
from ...core.journal import Journal, Step
from ...instrument.checks import Onset, Subject
from ...instrument.discovery import discovering_modules
from ...instrument.registry import ModuleRegistry
from ...replay.diagnose import Finding
from ...replay.loop import LoopDiagnoser
from ...replay.reproducer import save_evidence
from ..determinism import make_deterministic
from ..files.tracking import tracked
from ..onset import mark_onset
from ..patching import patched
from ..provenance import runtime_provenance
from . import score
from .as_main import run_as_main
from .entropy import repeatable
from .exits import ScriptProcess
from .failures import FailureLog
from .protocol import Answer, Request


class _Stop(BaseException):
    """Unwinds the script, past its `except Exception`."""


class _WatchedScript:
    def __init__(self, request: Request, answer_file: Path) -> None:
        self._request, self._answer_file = request, answer_file
        self._journal: Journal | None = None
        self._failures = FailureLog()
        self._stopped_at: int | None = None
        self._stack = ExitStack()
        self._process = ScriptProcess()
        self._registry = ModuleRegistry()
        self._loop = LoopDiagnoser(
            self._registry,
            self._failed,
            request.how_to_trace,
            self._record,
            request.trace_from,
            self._mark_onset,
        )

    def run(self) -> None:
        request, stack = self._request, self._stack
        if request.journal:
            artifacts = Path(request.artifacts) if request.artifacts else None
            self._journal = stack.enter_context(Journal(Path(request.journal), artifacts))
        if request.is_deterministic:
            make_deterministic()
        if request.tracking:
            stack.enter_context(tracked(request.tracking))
        stack.enter_context(patched(request.patch))
        stack.enter_context(self._process.intercepting_exit(self._exits_outright))
        self._seeding = stack.enter_context(repeatable(request.seed, request.overrides_seed))
        stack.enter_context(discovering_modules(self._registry))
        stack.enter_context(self._loop.watching())
        crash: BaseException | None = None
        try:
            run_as_main(request)
        except _Stop:
            pass
        except SystemExit as stop:
            # Hydra, for one, prints an exception and then exits.
            crash = (stop.__context__ or stop) if stop.code else None
        except Exception as error:
            crash = error
        if self._process.is_fork:  # of os.fork(), which comes back here as its parent does
            if crash:
                raise crash
            return
        self._conclude(crash)

    def _exits_outright(self, status: int) -> None:
        self._conclude(SystemExit(status) if status else None)

    def _conclude(self, crash: BaseException | None) -> None:
        if self._stopped_at is None:
            with suppress(_Stop):
                self._loop.conclude(crash)
        self._answer(crash if self._stopped_at is None else None)

    def _answer(self, crash: BaseException | None) -> None:
        if not self._process.is_fork:  # which shares its parent's files
            self._stack.close()
            if self._answer_file.exists():  # a fork has failed
                return
        checker, first = self._loop.checker, self._failures.first
        if first and self._request.evidence:
            save_evidence(first, Path(self._request.evidence))
        diagnosis = self._failures.diagnosis() or (None if crash else Diagnosis(failed=False))
        if diagnosis:
            diagnosis = replace(diagnosis, warnings=self._loop.warnings(diagnosis))
        answer = Answer(
            diagnosis,
            checker.steps,
            describe(crash) if crash else None,
            _traceback(crash) if crash else "",
            score.logged[-1] if score.logged else None,
            checker.skipped_steps,
            self._seeding.is_set_by_script,
            str(crash) if isinstance(crash, UsageError) else None,
            runtime_provenance(),
        )
        records.save(answer, self._answer_file)

    def _record(self, step: Step) -> None:
        if self._stopped_at is None or step.step <= self._stopped_at:
            if self._journal and not self._process.is_fork:
                self._journal.write(step)
        else:
            self._exit()

    def _mark_onset(self, onset: Onset) -> None:
        if self._stopped_at is not None:
            self._exit()
        if self._journal and not self._process.is_fork:
            mark_onset(self._journal, onset, self._loop.checker)

    def _failed(self, finding: Finding, onset: Onset) -> None:
        self._failures.add(finding)
        if self._process.is_fork:
            self._exit()
        if self._request.keep_going and onset.subject in (Subject.LOSS, Subject.GRADIENT):
            return
        self._stopped_at = self._loop.checker.steps - 1
        raise _Stop

    def _exit(self) -> NoReturn:
        """For where `_Stop` cannot end the script: it was swallowed, or this is a fork."""
        self._journal, self._stopped_at = None, sys.maxsize
        self._answer(None)
        self._process.end()


def _traceback(crash: BaseException) -> str:
    """The traceback as the script alone would have shown it."""
    if isinstance(crash, SystemExit | UsageError):
        return ""
    shown = traceback.TracebackException.from_exception(crash)
    shown.stack[:] = [frame for frame in shown.stack if not is_engine(frame.filename)]
    return "".join(shown.format())


def main() -> None:
    request_file, answer_file = map(Path, sys.argv[1:])
    _WatchedScript(records.load(Request, request_file), answer_file).run()
