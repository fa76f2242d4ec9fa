"""From an onset and the tracer's marks to a diagnosis."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from torch import Tensor

from ..core.diagnosis import Diagnosis, Growth, Origin, Peak, Phase
from ..core.journal import Step
from ..instrument import internals
from ..instrument.checks import Onset, StepChecker, Subject
from . import kinds
from .births import RANK, Birth, Cause
from .lineage import Lineage, Trail, merged
from .ops import floats_in
from .propagation import describe_input
from .tracer import Tracer

_MOST_CLEARED = 5
_MOST_PEAKS = 10
_DIVERGENT_GROWTH = 1e3


@dataclass(frozen=True)
class Suspect:
    """A birth whose values reached the failure, and the diagnosis that would blame it."""

    diagnosis: Diagnosis
    birth: Birth


def untraced(onset: Onset, checker: StepChecker) -> Diagnosis:
    """What the checks alone know."""
    growth = [Growth(s.step, f"{s.loss:.4g}", f"{s.grad_norm:.4g}") for s in checker.recent]
    return Diagnosis(
        failed=True,
        step=onset.step,
        symptom=str(onset.symptom),
        updates=checker.updates,
        growth=tuple(growth),
    )


def suspects(
    tensors: Sequence[Tensor], onset: Onset, checker: StepChecker, tracer: Tracer
) -> list[Suspect]:
    """Every origin that has an equal claim to the bad values of `tensors`, earliest first."""
    with internals.unobserved():
        lineage = merged(trail for t in floats_in(list(tensors)) for trail in tracer.marks.of(t))
    # Only values that nobody asked for compete. Among the others, the first is the start.
    rivals = [trail for trail in lineage if RANK[trail.birth.cause] == 0] or lineage[:1]
    by_call: dict[object, Trail] = {}
    for trail in rivals:
        by_call.setdefault(trail.birth.moment.site.call, _as_derivative(trail, lineage))
    watched = replace(untraced(onset, checker), cleared=_cleared(tracer, lineage))
    diverging = is_diverging(checker.recent)
    return [
        Suspect(_diagnose(watched, trail, onset, tracer, diverging), trail.birth)
        for trail in by_call.values()
    ]


def _diagnose(
    watched: Diagnosis, trail: Trail, onset: Onset, tracer: Tracer, diverging: bool
) -> Diagnosis:
    birth = trail.birth
    moment, site = birth.moment, birth.moment.site
    if site.place is None:
        return watched.noting(f"The values were born in {site.op}, which no user code called.")
    phase = _phase(birth, onset)
    kind = kinds.classify(birth, diverging)
    bad_input = trail.bad_input
    notes = []
    if birth.is_first_use:
        bad_input = describe_input(moment, birth.element.shape, birth.element.rows)
        notes.append("This is where the value was first used. It was made where no tracer ran.")
    if phase != "optimizer" and 0 < moment.step < onset.step:
        notes.append(f"The value was born earlier, at step {moment.step}.")
    if moment.phase != "backward" and onset.subject is Subject.GRADIENT:
        notes.append("The loss was finite: the value did its damage only in the backward pass.")
    overflowed = kind in (kinds.OVERFLOW, kinds.DIVERGENCE) and phase == "forward"
    return replace(
        watched,
        origin=Origin(
            phase,
            site.op,
            site.place.file,
            site.place.line,
            site.module,
            moment.kernel,
            site.place.source(),
            str(site.caller) if site.caller else None,
        ),
        kind=kind.name,
        mechanism=kind.mechanism,
        fix=kind.fix,
        element=birth.element,
        bad_input=bad_input,
        path=trail.describe(),
        activations=_rises(tracer.peaks) if overflowed else (),
    ).noting(*notes)


def _rises(peaks: Iterable[tuple[str, float]]) -> tuple[Peak, ...]:
    """The modules at which the activations grew tenfold again."""
    rises: list[tuple[str, float]] = []
    for module, size in peaks:
        if not rises or not size < 10 * rises[-1][1]:
            rises.append((module, size))
    return tuple(Peak(module, f"{size:.3g}") for module, size in rises[-_MOST_PEAKS:])


def _phase(birth: Birth, onset: Onset) -> Phase:
    moment = birth.moment
    if birth.cause is Cause.ENTERED:
        return "data"
    if moment.phase == "forward" and moment.before_forward:
        if onset.subject is Subject.PARAMETER and moment.step > onset.step:
            return "optimizer"  # an update by hand, after the last backward pass
        if moment.step < onset.step:
            return "data"
    return moment.phase


def _as_derivative(trail: Trail, lineage: Lineage) -> Trail:
    """If an op's forward value did harm only through its own derivative, blame the derivative."""
    site = trail.birth.moment.site
    for other in lineage:
        moment = other.birth.moment
        if moment.phase == "backward" and moment.site.call == site.call:
            return trail if trail.birth.moment.phase == "backward" else other
    return trail


def _cleared(tracer: Tracer, lineage: Lineage) -> tuple[str, ...]:
    involved = {trail.birth.moment.site.call for trail in lineage}
    involved |= {hop.site.call for trail in lineage for hop in trail.hops}
    harmless = [
        f"{value} from {site} did not reach the failure"
        for site, value in tracer.births
        if site.call not in involved and site.place
    ]
    distinct = list(dict.fromkeys(harmless))
    more = len(distinct) - _MOST_CLEARED
    return (*distinct[:_MOST_CLEARED], *([f"and {more} more"] if more > 0 else []))


def is_diverging(recent: Sequence[Step]) -> bool:
    """Whether the loss or the gradient norm rose a thousandfold over the last finite steps."""
    for series in ([abs(s.loss) for s in recent], [s.grad_norm for s in recent]):
        last = [value for value in series if math.isfinite(value)][-3:]
        rising = len(last) == 3 and all(a < b for a, b in pairwise(last))
        finite = [value for value in series if math.isfinite(value)]
        if rising and last[-1] > _DIVERGENT_GROWTH * min(finite):
            return True
    return False
