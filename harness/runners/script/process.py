"""Starting the process in which a script runs."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ...core import records
from ...core.files import import_root
from ...core.processes import describe_exit
from .protocol import Answer, Request

_BOOTSTRAP = (
    f"import sys; sys.path.append(sys.argv.pop(1)); from {__package__}.child import main; main()"
)


def run_watched(request: Request, environment: Mapping[str, str] | None = None) -> Answer:
    """Run the script once, with this process's terminal."""
    with tempfile.TemporaryDirectory(prefix="nan-harness-") as scratch:
        question, answer = Path(scratch, "request.json"), Path(scratch, "answer.json")
        records.save(request, question)
        # With the same seed, the order of a set of strings must repeat too.
        status = _call(question, answer, {"PYTHONHASHSEED": "0", **(environment or os.environ)})
        if answer.exists():
            return records.load(Answer, answer)
        return Answer(crash=f"its process {describe_exit(status)}")


def _call(question: Path, answer: Path, environment: Mapping[str, str]) -> int:
    # -P keeps the working folder off the path, as it is for `python script.py`.
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, *map(str, [import_root(), question, answer])]
    return subprocess.run(command, env=environment, check=False).returncode
