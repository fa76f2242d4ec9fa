"""Bad gradients and losses that the loop may yet drop, followed until their fate is known."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from ..core.diagnosis import Diagnosis
from .checks import Onset, StepChecker, Subject, Symptom, find_bad
from .failures import Failure, Inquiry, Listener
from .leaves import gradients_of, nodes_of
from .registry import Named
from .rounds import NextRound
from .skips import Skip

_MOST_GRADIENTS = 8


@dataclass(eq=False)
class _Doubt:
    failure: Failure
    skip: Skip  # if it is dropped
    inquiry: Inquiry | None = None
    found: Diagnosis | None = None  # for the warning
    weights: Named = field(default_factory=dict)  # that have it as a gradient, and were finite
    nodes: set[int] = field(default_factory=set)  # of a loss's graph
    steps: int = 1  # under accumulation, a gradient stays bad
    was_seen: bool = False  # by the loop
    round: NextRound | None = None

    @property
    def goes_on(self) -> bool:
        return self.round is not None and self.round.has_begun


class Guards:
    """However a guard is written, a bad gradient fails the run only if it gets to the weights."""

    def __init__(self, checker: StepChecker, listener: Listener) -> None:
        self.gradients: list[_Doubt] = []
        self.loss: _Doubt | None = None
        self._checker, self._listener, self._skips = checker, listener, checker.damage.skips
        self._round: NextRound | None = None

    def bad_gradient(self, failure: Failure, is_updated_by_hand: bool) -> None:
        """Diagnose it while the tape and the weights allow that, unless it can wait."""
        onset, names = failure.onset, failure.onset.symptom.names
        held = {name: failure.leaves[name] for name in names if name in failure.leaves}
        spoilt = find_bad(held)
        weights = {name: weight for name, weight in held.items() if name not in spoilt}
        for earlier in self.gradients:
            if weights and {*map(id, weights.values())} <= {*map(id, earlier.weights.values())}:
                earlier.steps += 1
                self._follow_loop(earlier)
                return
        doubt = _Doubt(failure, Skip.SCALER if onset.scale > 1 else Skip.GRADIENT, weights=weights)
        if doubt.skip is Skip.SCALER:
            if self._skips.wants_origin:
                doubt.found = self._listener.diagnose_unscaled(failure)
        elif self._skips.wants_origin or is_updated_by_hand:
            self._inquire(doubt)
        self.gradients.append(doubt)
        if len(self.gradients) > _MOST_GRADIENTS:
            self._conclude(self.gradients[0])
        self._follow_loop(doubt)

    def bad_loss(self, loss: Tensor) -> None:
        """The loop has looked at a bad tensor whose graph awaits a backward pass."""
        nodes = nodes_of([loss])
        if self.loss and not self.loss.nodes.isdisjoint(nodes):
            return
        self.check_weights()
        if self.loss:
            self._count(self.loss)
        onset = Onset(self._checker.steps, Symptom(Subject.WITHHELD_LOSS), [loss])
        self.loss = _Doubt(Failure(onset), Skip.LOSS, nodes=nodes, was_seen=True)
        if self._skips.wants_origin:
            self._inquire(self.loss)
        self._follow_loop(self.loss)

    def note_seen(self) -> None:
        """The loop has looked at a bad value, or has given it to an optimizer that dropped it."""
        for doubt in self.gradients:
            doubt.was_seen = True

    def before_backward(self, roots: list[Tensor], successors: Named | None = None) -> None:
        """Settle what the last round left. A functional update makes `successors` of weights."""
        self._stop_following()
        if self.loss and self.loss.nodes.isdisjoint(nodes_of(roots)):
            self._count(self.loss)
        self.loss = None
        self.check_weights(successors)
        for doubt in self.gradients[:]:
            if not find_bad(gradients_of(doubt.weights)):
                self._count(doubt)

    def check_weights(self, successors: Named | None = None) -> bool:
        """Report a gradient that has got to its weights by hand, and say if there was one."""
        for doubt in self.gradients:
            if find_bad(doubt.weights or successors or {}):
                self._fail(doubt)
                return True
        return False

    def reached(self, weights: Iterable[Tensor]) -> None:
        """A bad gradient has got to an optimizer's `weights`, perhaps as a copy."""
        ids = {*map(id, weights)}
        own = [d for d in self.gradients if not ids.isdisjoint(map(id, d.weights.values()))]
        self._fail((own or self.gradients[-1:])[0])

    def preempt(self) -> bool:
        """Another failure has come. Report in its place a gradient that nothing was to drop."""
        if self.check_weights():
            return True
        for doubt in self.gradients:
            is_guarded = doubt.skip is Skip.SCALER or self._skips.counts[Skip.GRADIENT]
            if not is_guarded and find_bad(gradients_of(doubt.weights)):
                self._fail(doubt)
                return True
        return False

    def conclude_gradients(self, has_raised: bool) -> bool:
        """The loop is over. Say whether a gradient has failed it."""
        self._stop_following()
        if self.check_weights():
            return True
        return any(self._conclude(doubt, has_raised) for doubt in self.gradients[:])

    def conclude_loss(self) -> None:
        if self.loss:
            (self._count if self.loss.goes_on else self._fail)(self.loss)

    def close(self) -> None:
        """Let go of whatever is still open."""
        self._stop_following()
        self.gradients, self.loss = [], None

    def _conclude(self, doubt: _Doubt, has_raised: bool = False) -> bool:
        """It fails if the loop gave up at it, or left it lying there without a look."""
        is_gone = bool(doubt.weights) and not find_bad(gradients_of(doubt.weights))
        is_dropped = doubt.goes_on and (doubt.was_seen or is_gone)
        if doubt.skip is Skip.SCALER or is_dropped or (is_gone and not has_raised):
            self._count(doubt)
            return False
        self._fail(doubt)
        return True

    def _inquire(self, doubt: _Doubt) -> None:
        doubt.inquiry = self._listener.inquire(doubt.failure)
        doubt.found = doubt.inquiry.diagnosis
        # Its tensors would keep a graph, or gradients that the loop has dropped, in memory.
        onset = doubt.failure.onset
        doubt.failure = Failure(Onset(onset.step, onset.symptom))

    def _count(self, doubt: _Doubt) -> None:
        self._forget(doubt)
        self._skips.add(doubt.skip, doubt.failure.onset.step, doubt.steps, doubt.found)

    def _fail(self, doubt: _Doubt) -> None:
        self._stop_following()
        self._forget(doubt)
        if doubt.inquiry:
            doubt.inquiry.fail()
        else:
            self._listener.failed(doubt.failure)

    def _forget(self, doubt: _Doubt) -> None:
        self.gradients = [other for other in self.gradients if other is not doubt]
        self.loss = None if doubt is self.loss else self.loss

    def _follow_loop(self, doubt: _Doubt) -> None:
        self._stop_following()
        self._round = doubt.round = NextRound()

    def _stop_following(self) -> None:
        if self._round:
            self._round.stop()
            self._round = None
