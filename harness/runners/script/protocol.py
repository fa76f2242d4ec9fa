"""What a script's process is asked to do, and what it answers."""

from dataclasses import dataclass, field
from typing import Any

from ...core.diagnosis import Diagnosis, Origin


@dataclass(frozen=True)
class Request:
    script: str
    args: tuple[str, ...]
    seed: int
    journal: str | None = None  # the folder to record steps in
    artifacts: str | None = None
    trace_from: int | None = None
    heal: Origin | None = None
    stop_after: int | None = None  # this step
    repeats: str | None = None  # the journal of the run that this one should match
    own_seeds: tuple[Any, ...] = ()  # the seeds that the script set in that run


@dataclass(frozen=True)
class Answer:
    steps: int = 0
    suspects: tuple[Diagnosis, ...] = ()
    crash: str | None = None  # the exception or exit status that ended the script
    traceback: str = ""
    score: float | None = None
    skipped_steps: int = 0
    compiled: bool = False
    diverged_at: int | None = None  # the first step whose loss differs from the run it repeats
    own_seeds: tuple[Any, ...] = ()
    provenance: dict[str, str] = field(default_factory=dict)
