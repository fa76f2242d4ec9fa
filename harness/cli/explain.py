"""`explain`: diagnose a script as it stands."""

import secrets
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

from ..core.errors import UsageError
from ..core.wording import counted
from ..runners.script.driver import investigate
from ..runners.script.protocol import Request
from .output import check_writable, conclude, say


def run(options: Namespace) -> int:
    script = Path(options.script)
    if not script.is_file():
        raise UsageError(f"there is no script {script}. Give the path of a Python file.")
    check_writable(options.json, not_over=script)
    with tempfile.TemporaryDirectory(prefix="nan-harness-") as journal:
        request = Request(
            options.script,
            tuple(options.args),
            seed=secrets.randbits(32) if options.seed is None else options.seed,
            journal=journal,
            trace_from=0 if options.trace_all else None,
        )
        finding = investigate(request, announce=say)
    answer, diagnosis = finding.answer, finding.diagnosis
    if diagnosis is None:
        print(answer.traceback, end="", file=sys.stderr)
        raise UsageError(
            f"{script} crashed after {counted(answer.steps, 'finite step')}, and no NaN or "
            f"infinity was found to be the cause: {answer.crash}"
        )
    if not diagnosis.failed and answer.steps == 0:
        raise UsageError(
            f"{script} never called backward(), so there was no step to watch. Give it the "
            "arguments that make it train, in this process and not in one that it starts."
        )
    if diagnosis.failed and options.seed is None and not answer.own_seeds:
        diagnosis = diagnosis.noting(f"To get this run again, pass --seed {request.seed}.")
    return conclude(diagnosis, options.json)
