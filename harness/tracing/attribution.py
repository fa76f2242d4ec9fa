"""From an onset and the tracer's marks to a diagnosis."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ..core.diagnosis import Diagnosis, Growth, Origin, Peak, Phase
from ..instrument import internals
from ..instrument.checks import Onset, StepChecker, Subject
from .advice import advise
from .births import RANK, Birth, Cause
from .course import Course, as_logged
from .elements import highest
from .focus import Focus
from .kinds import Kind, classify, extreme_behind
from .lineage import Lineage, Trail, merged
from .operands import element_of
from .ops import floats_in
from .propagation import describe_input
from .tracer import Tracer

_MOST_CLEARED = 5
_MOST_PEAKS = 10


@dataclass(frozen=True)
class Suspect:
    """A birth whose values reached the failure, and the diagnosis that would blame it."""

    diagnosis: Diagnosis
    birth: Birth  # of the element that did
    focus: Focus | None = None  # for a replay that is to learn more of it


def untraced(onset: Onset, checker: StepChecker) -> Diagnosis:
    """What the checks alone know."""
    growth = [Growth(s.step, f"{s.loss:.4g}", f"{s.grad_norm:.4g}") for s in checker.recent]
    return Diagnosis(
        failed=True,
        step=onset.step,
        symptom=str(onset.symptom),
        updates=checker.updates,
        growth=tuple(growth),
        logged_as=as_logged(onset.step, checker.history.updates),
    )


def suspects(
    tensors: Sequence[Tensor], onset: Onset, checker: StepChecker, tracer: Tracer
) -> list[Suspect]:
    """Every origin that has an equal claim to the bad values of `tensors`, earliest first."""
    with internals.unobserved():
        reaching = (trail for t in floats_in(list(tensors)) for trail in tracer.marks.of(t))
        lineage = merged(trail.coarse() for trail in reaching)
        # Only values that nobody asked for compete. Among the others, the first is the start.
        rivals = [trail for trail in lineage if RANK[trail.birth.cause] == 0] or lineage[:1]
        by_call: dict[object, Trail] = {}
        for trail in rivals:
            by_call.setdefault(trail.birth.site.call, _as_derivative(trail, lineage))
        watched = _with_other_births(untraced(onset, checker), tracer, lineage, onset)
        if tracer.mishaps:
            watched = watched.noting(f"The tracer could not follow {tracer.mishaps[0]}")
        course = Course.of(checker, onset)
        if rivals and rivals[0].birth.cause is Cause.CONVERTED:
            watched = replace(watched, came_from=_infinity_behind(lineage))
        return [_suspect(watched, trail, onset, tracer, course) for trail in by_call.values()]


def _suspect(
    watched: Diagnosis, trail: Trail, onset: Onset, tracer: Tracer, course: Course
) -> Suspect:
    birth = trail.birth.at(highest(trail.tags))
    moment, site = birth.moment, birth.site
    if birth.cause is Cause.RECEIVED:
        return Suspect(watched.noting(f"The values came from another rank, in {site}."), birth)
    if site.place is None:
        note = f"The values were born in {site.op}, which no user code called."
        return Suspect(watched.noting(note), birth)
    origin = Origin(
        _phase(birth, onset),
        site.op,
        site.place.file,
        site.place.line,
        site.module,
        birth.outside.ufunc if birth.outside else moment.kernel,
        site.place.source(),
        str(site.caller) if site.caller else None,
        site.caller.source() if site.caller else (),
    )
    kind = classify(birth, diverging=course.blow_up is not None)
    advice = advise(birth, kind, course)
    bad_input = trail.bad_input
    if birth.is_first_use:
        bad_input = describe_input(moment, birth.result.label, birth.whole.shape, birth.rows)
    overflowed = kind in (Kind.OVERFLOW, Kind.DIVERGENCE) and origin.phase == "forward"
    diagnosis = replace(
        watched,
        origin=origin,
        kind=kind.value,
        mechanism=advice.why,
        fix=advice.fix,
        element=element_of(birth),
        bad_input=bad_input,
        given=birth.background.given,
        came_from=birth.background.came_from or watched.came_from,
        path=(*[str(moment.site)] * bool(birth.outside), *trail.describe()),
        activations=_rises(tracer.peaks) if overflowed else (),
    ).noting(*_notes(birth, origin, onset))
    is_other_kind = kind not in (Kind.DIVERGENCE, Kind.BAD_DATA)
    if course.blow_up and course.has_updated and is_other_kind:
        diagnosis = diagnosis.noting(
            f"Training was diverging, which may be the real cause: {course.blow_up}. "
            f"{course.lower_rate()}."
        )
    return Suspect(diagnosis, birth, Focus(origin, extreme_behind(birth, kind)))


def _notes(birth: Birth, origin: Origin, onset: Onset) -> Iterator[str]:
    moment = birth.moment
    if birth.doubt:
        yield birth.doubt
    if birth.is_first_use:
        yield "This is where the value was first used. It was made where no tracer ran."
    if origin.phase != "optimizer" and not birth.outside and 0 < moment.step < onset.step:
        yield f"The value was born earlier, at step {moment.step}."
    if moment.phase != "backward" and onset.subject is Subject.GRADIENT:
        yield "The loss was finite: the value did its damage only in the backward pass."


def _infinity_behind(lineage: Lineage) -> str | None:
    """Where the infinite constants were put in that an op turned into NaN."""
    masks = [trail.birth for trail in lineage if trail.birth.cause is Cause.MASK]
    sites = [str(mask.moment.site) for mask in masks if not mask.is_first_use]
    return f"The infinity goes back to {' and '.join(dict.fromkeys(sites))}." if sites else None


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
        if (
            onset.subject is Subject.PARAMETER
            and moment.step > onset.step
            and moment.kernel != "to_copy"
        ):
            return "optimizer"  # an update by hand, after the last backward pass
        if moment.step < onset.step or onset.subject is Subject.PARAMETER:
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


def _with_other_births(
    watched: Diagnosis, tracer: Tracer, lineage: Lineage, onset: Onset
) -> Diagnosis:
    """They are harmless, unless a value came in from outside: any of them may have gone out."""
    involved = {trail.birth.site.call for trail in lineage}
    involved |= {trail.birth.moment.site.call for trail in lineage}
    involved |= {hop.site.call for trail in lineage for hop in trail.hops}
    others = {
        f"{value} from {site}": None
        for site, phase, value in tracer.births
        if site.call not in involved and site.place
        if phase != "backward" or onset.subject is not Subject.LOSS  # which they came too late for
    }
    shown, more = [*others][:_MOST_CLEARED], len(others) - _MOST_CLEARED
    if shown and (tracer.mishaps or any(_has_unseen_past(trail.birth) for trail in lineage)):
        return watched.noting(
            f"Also seen: {'; '.join(shown)}. No trail leads from there to the failure, but one may "
            "have been lost, as it is through NumPy, a list or a file."
        )
    cleared = [f"{other} did not reach the failure" for other in shown]
    return replace(watched, cleared=(*cleared, *[f"and {more} more"] * (more > 0)))


def _has_unseen_past(birth: Birth) -> bool:
    is_unseen = birth.cause in (Cause.ENTERED, Cause.WRITTEN) or birth.is_first_use
    # A lone infinity that is typed in may be a mask, or what `.item()` gave some steps ago.
    is_number = birth.cause is Cause.MASK and birth.moment.kernel in ("from_numpy", "mul", "add")
    return (is_unseen or is_number) and birth.outside is None
