"""The failures of a run that goes on past them."""

from dataclasses import replace

from ...core.diagnosis import Diagnosis
from ...core.wording import counted
from ...replay.diagnose import Finding

_MOST_STEPS_SHOWN = 8


class FailureLog:
    """Keeps the first failure of each origin, and the steps at which that came again."""

    def __init__(self) -> None:
        self.first: Finding | None = None
        self._by_origin: dict[object, tuple[Diagnosis, list[int | None]]] = {}
        self._last_step: int | None = None

    def add(self, finding: Finding) -> None:
        diagnosis, origin = finding.diagnosis, finding.diagnosis.origin
        assert diagnosis.step is not None
        follows, self._last_step = self._last_step == diagnosis.step - 1, diagnosis.step
        if origin is None and follows:  # under accumulation, a gradient stays bad until the update
            return
        self.first = self.first or finding
        key = (origin.phase, origin.op, origin.site) if origin else diagnosis.symptom
        self._by_origin.setdefault(key, (diagnosis, []))[1].append(diagnosis.step)

    def diagnosis(self) -> Diagnosis | None:
        found = [_with_repeats(first, steps[1:]) for first, steps in self._by_origin.values()]
        return replace(found[0], later=tuple(found[1:])) if found else None


def _with_repeats(diagnosis: Diagnosis, steps: list[int | None]) -> Diagnosis:
    if not steps:
        return diagnosis
    shown = ", ".join(map(str, steps[:_MOST_STEPS_SHOWN])) + ", ..." * (
        len(steps) > _MOST_STEPS_SHOWN
    )
    return diagnosis.noting(f"It came again at {counted(len(steps), 'later step')}: {shown}.")
