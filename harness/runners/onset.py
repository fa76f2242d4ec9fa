"""Putting a failure on disk before it is diagnosed."""

from ..core.journal import Journal
from ..instrument.checks import Onset, StepChecker
from ..tracing.attribution import untraced


def mark_onset(journal: Journal, onset: Onset, checker: StepChecker) -> None:
    if onset.error:  # only its diagnosis can tell whether a non-finite value caused it
        journal.mark_onset(None)
    else:
        checker.flush()
        journal.mark_onset(untraced(onset, checker))
