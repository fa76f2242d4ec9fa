"""Running a script in a fork of a process that has torch. Keep this light: each fork loads it."""

import multiprocessing
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from harness.core import records
from harness.core.errors import UsageError
from harness.runners.script.protocol import Answer
from harness.sweep.launching.workers import call_in_subprocess


def run_script_in_fork(request, environment, quiet):
    with tempfile.TemporaryDirectory() as scratch:
        question, answer = Path(scratch, "request.json"), Path(scratch, "answer.json")
        records.save(request, question)
        with suppress(UsageError):  # the script's process may exit outright
            call_in_subprocess(_script_main, question, answer)
        return records.load(Answer, answer)


def _script_main(question, answer):
    from harness.runners.script.child import main

    multiprocessing.process._parent_process = None  # as in a process of its own
    multiprocessing.current_process().name = "MainProcess"
    sys.argv[1:] = [str(question), str(answer)]
    main()
