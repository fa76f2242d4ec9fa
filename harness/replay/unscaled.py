"""Telling a routine overflow of the loss scale from a fault that the scaler hides."""

from ..core.diagnosis import Diagnosis
from ..instrument import internals
from ..instrument.checks import Onset, StepChecker, Subject, Symptom, find_bad
from ..instrument.registry import ModuleRegistry
from ..tracing.tracer import Tracer
from .comparison import Agreement
from .diagnose import diagnose
from .step import ReplayableStep


def diagnose_unscaled(
    step: ReplayableStep, number: int, checker: StepChecker, registry: ModuleRegistry
) -> Diagnosis | None:
    """`step` replays without the scale. If it is finite then, the overflow was routine.

    Returns None if it cannot be replayed.
    """
    try:
        with step.replay(Tracer(registry)) as replay, internals.unobserved():
            if not replay.is_whole or replay.agreement > Agreement.SAME_BAD_VALUES:
                return None
            bad = find_bad(replay.named[Subject.GRADIENT])
    except Exception:  # nothing has failed, so this may cost only a warning's origin
        return None
    if not bad:
        return Diagnosis(failed=False)
    onset = Onset(number, Symptom(Subject.GRADIENT, tuple(bad)), list(bad.values()))
    finding = diagnose(step, onset, checker, registry)
    return finding.diagnosis if finding else None
