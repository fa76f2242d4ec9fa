"""Running a script under watch, and again under the tracer if it fails."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from ...core import records
from ...core.diagnosis import Diagnosis, Origin
from ...core.journal import ONSET, Journal, Step, count_rows, read_rows
from ...core.processes import describe_exit
from ...core.wording import counted
from ...replay.experiments import choose_origin
from .protocol import Answer, Request

COMPILE_NOTE = "torch.compile was switched off. Compiled code may round differently."

# -P keeps the working folder off the path, as it is for `python script.py`.
_BOOTSTRAP = (
    f"import sys; sys.path.append(sys.argv.pop(1)); from {__package__}.child import main; main()"
)
_ROOT = Path(__file__).parents[3]
_TRACED_MILLISECONDS = 1000  # of untraced training before the failure
_EXPERIMENT_SECONDS = 120  # a script that takes longer to fail is not run a third time


@dataclass(frozen=True)
class Finding:
    answer: Answer  # of the first run
    diagnosis: Diagnosis | None  # None if the script crashed for another reason


def investigate(
    request: Request,
    environment: Mapping[str, str] | None = None,
    announce: Callable[[str], None] = lambda message: None,
) -> Finding:
    """Run the script. Its first run has the terminal, and writes to `request.journal`."""
    started = time.monotonic()
    # The order of a set of strings must repeat too.
    environment = {"PYTHONHASHSEED": "0", **(environment or os.environ)}
    first = _run(request, environment, quiet=False)
    if not first.suspects:
        return Finding(first, None if first.crash else _noted(Diagnosis(failed=False), first))

    assert request.journal
    journal, watched = Path(request.journal), first.suspects[0]
    assert watched.step is not None
    (journal / ONSET).touch()
    again = replace(
        request,
        journal=None,
        artifacts=None,
        own_seeds=first.own_seeds,
        trace_from=request.trace_from or 0,
    )
    traced = first
    if request.trace_from is None:
        again = replace(again, trace_from=_trace_start(journal, watched.step))
        announce(f"Trouble at step {watched.step}. Running the script again to trace it.")
        started = time.monotonic()
        # If the run does not repeat, give it a fair chance to fail at another step.
        second = replace(again, repeats=request.journal, stop_after=2 * watched.step + 100)
        traced = _run(second, environment, quiet=True)

    if not traced.suspects or traced.crash:
        if first.crash and count_rows(journal) == watched.step:
            return Finding(first, None)
        return Finding(first, _noted(watched.noting(_why_not_repeated(traced)), first))

    def repeat(heal: Origin) -> Diagnosis:
        announce(f"Running it again without the bad values of {heal.op} at {heal.site}.")
        healed = _run(replace(again, heal=heal, stop_after=watched.step), environment, quiet=True)
        return healed.suspects[0] if healed.suspects else Diagnosis(failed=False)

    repeated = traced.diverged_at is None and traced.suspects[0].step == watched.step
    affordable = time.monotonic() - started < _EXPERIMENT_SECONDS
    can_repeat = repeated and affordable and traced is not first
    diagnosis = choose_origin(traced.suspects, repeat if can_repeat else None)
    if not repeated:
        diagnosis = replace(diagnosis, step=watched.step, updates=watched.updates).noting(
            "The script does not repeat exactly. The origin is that of a second run, which failed "
            f"at step {traced.suspects[0].step}."
        )
    if count_rows(journal) == watched.step:  # it raised before its backward pass
        with Journal(journal) as unfinished:
            unfinished.write(Step(watched.step, nonfinite=True))
    return Finding(first, _noted(diagnosis, first))


def _run(request: Request, environment: Mapping[str, str], quiet: bool) -> Answer:
    with tempfile.TemporaryDirectory(prefix="nan-harness-") as scratch:
        question, answer = Path(scratch, "request.json"), Path(scratch, "answer.json")
        records.save(request, question)
        stream = subprocess.DEVNULL if quiet else None
        process = subprocess.run(
            [sys.executable, "-P", "-c", _BOOTSTRAP, _ROOT, question, answer],
            stdin=stream,
            stdout=stream,
            stderr=stream,
            env=environment,
            check=False,
        )
        if answer.exists():
            return records.load(Answer, answer)
        return Answer(crash=f"its process {describe_exit(process.returncode)}")


def _trace_start(journal: Path, failing_step: int) -> int:
    """Trace the last second of training, and at least two steps."""
    start = max(0, failing_step - 10_000)
    rows = read_rows(journal, start)
    early = sum(rows[-1].milliseconds - row.milliseconds > _TRACED_MILLISECONDS for row in rows)
    return max(0, min(start + early, failing_step - 2))


def _why_not_repeated(second: Answer) -> str:
    how = f"crashed ({second.crash})" if second.crash else "stayed finite"
    if second.diverged_at is not None:
        how = f"differed from step {second.diverged_at} on, and {how}"
    return f"A second run {how}. Use `explain --trace-all`, which traces the first run."


def _noted(diagnosis: Diagnosis, answer: Answer) -> Diagnosis:
    notes = [COMPILE_NOTE] if answer.compiled else []
    if answer.skipped_steps:
        steps = counted(answer.skipped_steps, "step")
        notes.append(f"GradScaler or the script's own check skipped {steps} with bad values.")
    return diagnosis.noting(*notes)
