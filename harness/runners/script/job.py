"""The folder through which the processes of one command report to whoever started it."""

import fcntl
import os
import signal
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ...core import records
from .protocol import Answer, Request

VARIABLE = "NAN_HARNESS_JOB"
_STARTUP = str(Path(__file__).with_name("startup"))


@dataclass(frozen=True)
class JobFolder:
    path: Path

    @staticmethod
    def create(path: Path, request: Request) -> "JobFolder":
        for name in ("processes", "ranks", "answers", "drafts"):
            (path / name).mkdir()
        records.save(request, path / "request.json")
        return JobFolder(path)

    def request(self) -> Request:
        return records.load(Request, self.path / "request.json")

    def reaching(self, environment: Mapping[str, str]) -> dict[str, str]:
        """The variables by which each Python that is started with them joins the job."""
        paths = filter(None, [_STARTUP, environment.get("PYTHONPATH")])
        return {VARIABLE: str(self.path), "PYTHONPATH": os.pathsep.join(paths)}

    def join(self) -> None:
        """Take a lock that lasts as long as this process, so that its id is never mistaken."""
        with suppress(OSError):  # the job is over
            lock = os.open(self.path / "processes" / str(os.getpid()), os.O_WRONLY | os.O_CREAT)
            os.set_inheritable(lock, True)  # through exec
            fcntl.lockf(lock, fcntl.LOCK_EX)

    def join_as_rank(self, rank: int) -> None:
        (self.path / "ranks" / f"{os.getpid()}-{rank}").touch()

    def claim_journal(self) -> bool:
        """Only one process gets it."""
        with suppress(FileExistsError):
            (self.path / "journal").mkdir()
            return True
        return False

    def answer(self, answer: Answer, is_draft: bool = False) -> None:
        """A draft stands if its process ends before it has a better answer."""
        with suppress(FileNotFoundError):  # this process has outlived the job
            records.save(
                answer, self.path / ("drafts" if is_draft else "answers") / f"{os.getpid()}.json"
            )

    def answered(self, drafts: bool = False) -> set[int]:
        return {
            int(file.stem)
            for file in (self.path / ("drafts" if drafts else "answers")).glob("[0-9]*.json")
        }

    def answer_of(self, pid: int) -> Answer:
        final = self.path / "answers" / f"{pid}.json"
        return records.load(Answer, final if final.exists() else self.path / "drafts" / final.name)

    def ranks(self) -> dict[int, int]:
        """By process id."""
        names = (file.name.split("-") for file in (self.path / "ranks").iterdir())
        return {int(pid): int(rank) for pid, rank in names}

    def is_alive(self, pid: int) -> bool:
        with open(self.path / "processes" / str(pid), "a") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return True
        return False

    def kill(self) -> None:
        """All are stopped first, so that none sees another end and complains of it."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in self._living():
                with suppress(ProcessLookupError):
                    os.kill(pid, number)

    def _living(self) -> Iterator[int]:
        pids = sorted(int(file.name) for file in (self.path / "processes").iterdir())
        return filter(self.is_alive, pids)
