"""Making recorded calls again, and checking each result against the live one."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..instrument import internals, patches
from ..instrument.effects import Effect
from ..instrument.entries import AUTOCAST_DEVICES, Entry, Modes, Slot
from ..instrument.leaves import node_of, roots_of
from ..instrument.norms import can_be_bad, is_plain
from ..instrument.objects import tensors_in
from ..instrument.random_state import RandomState
from ..instrument.roles import Role, declare_role
from ..instrument.state import StateIndex
from ..tracing.lineage import LastingMarks
from ..tracing.sites import Caller
from ..tracing.tracer import Tracer
from .comparison import Agreement, compare, summarize
from .counterparts import Counterparts
from .rollback import Rollback
from .undo_log import UndoLog
from .updates import make_finite

declare_role(__file__, Role.REPLAY)


class Unavailable(Exception):
    """A call cannot be made again."""


class _BackwardEnded(BaseException):
    """Leaves a whole call once its backward pass has run."""


class Playback:
    """One replay of a tape, on the live model. Leaving `running` puts everything back."""

    def __init__(self, entries: Sequence[Entry], tracer: Tracer) -> None:
        self.counterparts, self.rollback = Counterparts(), Rollback()
        self.agreements: dict[Entry, Agreement] = {}
        self.errors: dict[Entry, Exception] = {}
        self.confirmed: list[Tensor] = []  # live tensors whose marks the replay has borne out
        self.roots: list[Tensor] = []  # of the backward pass, if one ran
        self.is_approximate = False
        self._entries, self._tracer = entries, tracer
        self._values: dict[Slot, Tensor] = {}
        self._last_write = {w.memory: entry for entry in entries for w in entry.writes}
        self._position = {entry: position for position, entry in enumerate(entries)}

    @contextmanager
    def running(self, known: LastingMarks) -> Iterator[None]:
        with ExitStack() as self.cleanup:
            self.cleanup.callback(RandomState.save(with_python=True).restore)
            self.cleanup.enter_context(self.rollback.undoing())
            self.undo_log = UndoLog(self._entries, self.rollback, self.cleanup)
            with internals.unobserved():
                self._tracer.marks = known.still_true()
            yield

    def play(self, needed: Sequence[Entry], before_call: Callable[[Entry], None]) -> None:
        """Make these calls. One that goes wrong is noted, and does not hold up the others."""
        last_use = {slot: entry for entry in needed for slot in (*entry.results, *entry.inputs)}
        chosen = set(needed)
        for entry in self._entries:
            if entry not in chosen:
                self.undo_log.redo(entry)
                continue
            try:
                with internals.unobserved():
                    before_call(entry)
                self._play(entry)
            except Exception as error:
                self.errors[entry] = error
                raised_too = entry.raised and type(error) is entry.raised[0]
                self.agreements[entry] = Agreement.SAME if raised_too else Agreement.DIFFERENT
            for slot in (*entry.results, *entry.inputs):
                if slot and last_use[slot] is entry:
                    self._values.pop(slot, None)

    def value_of(self, slot: Slot) -> Tensor:
        if slot in self._values:
            return self._values[slot]
        if (live := slot.tensor()) is None:
            raise Unavailable("a tensor that it used is gone")
        if node_of(live) and not slot.has_graph and slot.held is not None:
            return self._values.setdefault(slot, live.detach())  # it got its graph only later
        return self.counterparts.of(live)

    def _play(self, entry: Entry) -> None:
        if not entry.is_repeatable:
            raise Unavailable("a call in it changed state that cannot be put back")
        with internals.unobserved():
            args, kwargs = self._unpacked(entry.args), self._unpacked(entry.kwargs)
            if entry.traits.effect is Effect.ANNOTATES and entry.inputs[0] not in self._values:
                return  # the live tensor is as it was left
            self._restore_state(entry, args)
            first_node, first_made = internals.next_node_number(), len(self.rollback.made)
        returned = self._call(entry, args, kwargs)
        with internals.unobserved():
            results = tensors_in(returned) if entry.results else []
            if entry.nodes:
                made = (reference() for reference in self.rollback.made[first_made:])
                survivors = [tensor for tensor in made if tensor is not None]
                self.counterparts.add_kept_aside(entry, first_node, survivors)
            self.rollback.made.clear()
        if entry.raised or (len(results) != len(entry.results) and not self.roots):
            raise Unavailable("a call in it ended otherwise")
        for slot, result in zip(entry.results, results, strict=False):
            if slot:
                self._values[slot] = result
        with internals.unobserved():
            self.agreements[entry] = self._check(entry)

    def _call(self, entry: Entry, args: Any, kwargs: Any) -> Any:
        tracer = self._tracer
        if entry.step != tracer.step:
            tracer.begin_step(entry.step)
        if not entry.before_forward:
            tracer.begin_forward()
        tracer.caller = Caller.of(entry.stack, entry.is_fetching)
        # `empty` gives other values each time, so take the live ones if nothing has set them.
        slot = entry.results[0] if entry.traits.is_uninitialised and entry.results else None
        if slot and slot.memory not in self._last_write:
            with internals.unobserved():
                self.rollback.garbage = slot.whole_storage()
        try:
            with (
                _in_modes(entry.modes),
                self.counterparts,
                patches.intercepted(patches.BACKWARD, self._backward),
            ):
                if entry.is_backward:
                    return self._backward(entry.func, *args, **kwargs)
                return entry.func(*args, **kwargs)
        except _BackwardEnded:
            return None

    def _backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if self.roots:  # reentrant checkpointing, or one spelling of `backward` calling the other
            return backward(*args, **kwargs)
        with internals.unobserved():
            self.roots = [*map(self.counterparts.of, roots_of(args, kwargs))]
        self.counterparts.release_kept_aside()
        backward(*args, **kwargs)
        raise _BackwardEnded

    def _restore_state(self, entry: Entry, args: Any) -> None:
        if entry.state:
            self.cleanup.callback(entry.state.current().restore)
            if entry.callee is not None:  # it may have gained state since it was last indexed
                self.cleanup.callback(StateIndex(entry.callee).save(sys.maxsize).restore)
            for tensor, _ in entry.state.tensors:
                self.rollback.save(tensor)
            entry.state.restore()
        if isinstance(entry.callee, torch.ScriptFunction | torch.ScriptMethod):
            internals.forget_optimized_plan(entry.callee)
        if entry.random:
            entry.random.restore()
        lost = [w.target for w in entry.writes if w.target is not None and w.before is None]
        self.is_approximate |= make_finite(lost, self._tracer.marks, self.rollback)

    def _check(self, entry: Entry) -> Agreement:
        """Compare what the entry has given its final values, and pass on the marks."""
        worst, marks = Agreement.SAME, self._tracer.marks
        written = {write.memory for write in entry.writes}
        for slot, replayed in self._values.items() if written else self._results(entry):
            if written and slot.memory not in written and slot not in entry.results:
                continue
            last = self._last_write.get(slot.memory)
            is_final = last is None or self._position[last] <= self._position[entry]
            live = _live_values(slot, replayed) if is_final else None
            agreement = Agreement.SAME
            if live is not None:
                agreement = compare(summarize(live), summarize(replayed))
                if agreement < Agreement.DIFFERENT and (lineage := marks.of(replayed)):
                    marks.write(live, lineage)
                    self.confirmed += [live] * (agreement < Agreement.BOTH_BAD)
            tensor = slot.tensor()
            if tensor is not None and (
                slot.has_graph
                or node_of(replayed)
                or self._tracer.healed
                or agreement < Agreement.DIFFERENT
            ):
                self.counterparts.add(tensor, replayed)
            worst = max(worst, agreement)
        for write in entry.writes:
            if write.target is not None and can_be_bad(write.target):
                expected = self.undo_log.written_by(write)
                agreement = Agreement.SAME
                if expected is not None:
                    agreement = compare(summarize(expected), summarize(write.values()))
                self.confirmed += [write.target.detach()] * (agreement < Agreement.BOTH_BAD)
                worst = max(worst, agreement)
        return worst

    def _results(self, entry: Entry) -> list[tuple[Slot, Tensor]]:
        return [(slot, self._values[slot]) for slot in entry.results if slot in self._values]

    def _unpacked(self, value: Any) -> Any:
        kind = type(value)
        if kind is Slot:
            return self.value_of(value)
        if kind is dict:
            return {key: self._unpacked(item) for key, item in value.items()}
        if kind is tuple or kind is list:
            return kind(map(self._unpacked, value))
        return (
            value.copy(order="K") if isinstance(value, np.ndarray) else value
        )  # it may be written


def _live_values(slot: Slot, replayed: Tensor) -> Tensor | None:
    """What the live run has in the place of `replayed`, if it still has that memory."""
    whole = slot.whole_storage() if can_be_bad(replayed) and replayed.numel() else None
    if whole is None:
        return None
    if (live := slot.tensor()) is not None and is_plain(live):
        return live
    if whole.nbytes != replayed.untyped_storage().nbytes():
        return None
    return whole.as_strided(replayed.shape, replayed.stride(), replayed.storage_offset())


@contextmanager
def _in_modes(modes: Modes) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(modes.inference))
        stack.enter_context(torch.set_grad_enabled(modes.grad))
        for device in AUTOCAST_DEVICES:
            dtype = (modes.autocast or {}).get(device)
            if dtype or torch.is_autocast_enabled(device):
                # Cached casts would belong to the live graph.
                autocast = torch.autocast(device, dtype, dtype is not None, cache_enabled=False)
                stack.enter_context(autocast)
        yield
