"""Running a command under watch, and ending all its processes together."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ...core.files import import_root
from .answers import combine
from .job import VARIABLE, JobFolder
from .protocol import Answer, Request

# A checkout leaves the path again, since its models/ would hide a user's.
_BOOTSTRAP = (
    "import sys; sys.path.append(sys.argv.pop(1)); import harness; sys.path.pop(); "
    f"from {__package__}.descendants import main; main()"
)
_POLL_SECONDS = 0.02
_PATIENCE_SECONDS = 60  # with a rank that is still writing its answer, or finishing its training


def run_watched(request: Request, environment: Mapping[str, str] | None = None) -> Answer:
    """Run the command once, with this process's terminal."""
    # With the same seed, the order of a set of strings must repeat too.
    environment = {"PYTHONHASHSEED": "0", **(environment or os.environ), VARIABLE: ""}
    with tempfile.TemporaryDirectory(prefix="nan-harness-", ignore_cleanup_errors=True) as scratch:
        job, has_ended = JobFolder.create(Path(scratch), request), threading.Event()
        with ThreadPoolExecutor(1) as background:
            supervision = background.submit(_supervise, job, has_ended)
            try:
                status = _call(job.path, environment)
            except BaseException:
                job.kill()
                raise
            finally:
                has_ended.set()
        answers = [*map(job.answer_of, sorted(job.answered() | job.answered(drafts=True)))]
        return combine(answers, status, dead=supervision.result())


def _call(folder: Path, environment: Mapping[str, str]) -> int:
    # -P keeps the working folder off the path, as it is for `python script.py`.
    command = [sys.executable, "-P", "-c", _BOOTSTRAP, str(import_root()), str(folder)]
    return subprocess.run(command, env=environment, check=False).returncode


def _supervise(job: JobFolder, has_ended: threading.Event) -> list[int | None]:
    """Kill the job once a process asks for that, or a rank dies. Return the ranks of the dead."""
    read: set[int] = set()
    deadline = None
    while True:
        is_over, trainers = has_ended.is_set(), job.trainers()
        living = {pid for pid in trainers if job.is_alive(pid)}
        answered = job.answered()
        dead = [trainers[pid] for pid in sorted(trainers.keys() - living - answered)]
        if any(rank is not None for rank in dead):
            # The first to die may have been asked just before it did.
            dead += [trainers[pid] for pid in living if _has_died(job, pid)]
            job.kill()
            return dead
        if any(job.answer_of(pid).ends_job for pid in answered - read):
            _wait_for_ranks(job)
            job.kill()
            return []
        read = answered
        if is_over:  # rank 0 may itself have started the others
            deadline = deadline or time.monotonic() + _PATIENCE_SECONDS
            if all(trainers[pid] is None for pid in living - answered):
                return dead
            if time.monotonic() > deadline:
                return dead
            time.sleep(_POLL_SECONDS)
        has_ended.wait(_POLL_SECONDS)


def _has_died(job: JobFolder, pid: int) -> bool:
    return not job.is_alive(pid) and pid not in job.answered()


def _wait_for_ranks(job: JobFolder) -> None:
    """Those that have begun to answer, one of which may have evidence to save."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    begun = [pid for pid in job.answered(drafts=True) if job.answer_of(pid).rank is not None]
    while any(map(job.is_alive, {*begun} - job.answered())) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
