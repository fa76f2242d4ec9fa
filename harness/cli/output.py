"""What commands print and write."""

import sys
from pathlib import Path

from ..core import records
from ..core.diagnosis import Diagnosis
from ..core.errors import UsageError


def say(message: str) -> None:
    """Talk to the user beside the output proper, which may be piped."""
    print(message, file=sys.stderr, flush=True)


def check_writable(file: Path | None, not_over: Path | None = None) -> None:
    """Refuse an output file now rather than after the work."""
    if file is None:
        return
    if file.is_dir() or not file.parent.is_dir():
        raise UsageError(f"cannot write {file}: give a file in a folder that exists")
    if file.suffix == ".py" or (not_over and file.resolve() == not_over.resolve()):
        raise UsageError(f"will not overwrite {file}: the option takes the file to write first")


def conclude(diagnosis: Diagnosis, json_file: Path | None) -> int:
    print(diagnosis)
    if json_file:
        json_file.write_text(records.dumps(diagnosis), encoding="utf-8")
    return int(diagnosis.failed)
