"""Choosing between several origins by experiment."""

from collections.abc import Callable, Sequence

from ..core.diagnosis import Diagnosis, Origin

_MOST_EXPERIMENTS = 4


def choose_origin(
    suspects: Sequence[Diagnosis], repeat: Callable[[Origin], Diagnosis] | None = None
) -> Diagnosis:
    """Pick the suspect without which the failure goes away.

    `repeat` runs the failing step again with one origin's values made finite. Without it, or if
    no single suspect is to blame, the earliest is reported and the doubt is noted.
    """
    first, *others = suspects
    if not others:
        return first
    for suspect in suspects[:_MOST_EXPERIMENTS] if repeat else ():
        assert repeat and suspect.origin
        outcome = repeat(suspect.origin)
        if (outcome.step, outcome.symptom) != (suspect.step, suspect.symptom):
            rest = _listed([other for other in suspects if other is not suspect])
            return suspect.noting(
                f"Confirmed by experiment: with these values made finite the failure goes, though "
                f"non-finite values from {rest} mix with them."
            )
    doubt = "making any one finite does not cure it" if repeat else "no experiment tells them apart"
    return first.noting(
        f"Values from {_listed(others)} also reach the failure, and {doubt}. This is the earliest."
    )


def _listed(suspects: Sequence[Diagnosis]) -> str:
    return ", ".join(f"{s.origin.op} at {s.origin.site}" for s in suspects if s.origin)
