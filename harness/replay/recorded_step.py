"""Replaying from the tape: a failing step, or the making of a bad value that outlives its step."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from ..core.errors import describe
from ..instrument import internals
from ..instrument.checks import Subject
from ..instrument.entries import Entry
from ..instrument.leaves import gradients_of
from ..instrument.norms import is_plain
from ..instrument.registry import ModuleRegistry, Named, unique
from ..instrument.session import Failure
from ..instrument.slicing import dependencies, find_bad_results, has_live_graph
from ..instrument.tape import Tape
from ..tracing.calls import torch_name
from ..tracing.lineage import LastingMarks
from ..tracing.sites import Caller
from ..tracing.tracer import Tracer
from .comparison import Agreement
from .playback import Playback, Unavailable
from .step import NotRepeatable, Replay
from .updates import APPROXIMATE, make_finite, optimizer_state, repeat_update

EAGER = (
    "Compiled code was replayed eagerly, where it rounds differently and draws other random "
    "numbers."
)


@dataclass(frozen=True)
class RecordedStep:
    failure: Failure
    tape: Tape
    registry: ModuleRegistry
    known: LastingMarks

    @contextmanager
    def replay(self, tracer: Tracer) -> Iterator[Replay]:
        failure, entries = self.failure, self.tape.entries
        with internals.unobserved():
            bad = find_bad_results(entry for entry in entries if not has_live_graph(entry))
        playback, replay, batch = Playback(entries, tracer), Replay(), _Batch()
        with playback.running(self.known):
            essential, needed = self._choose(entries, bad, playback)
            _set_gradients_aside(failure.leaves, playback.cleanup)
            if failure.onset.subject is Subject.BUFFER:
                self._restore_buffers(entries, playback, tracer)
            with tracer.tracing():
                playback.play(
                    needed, lambda entry: batch.add(entry, playback) if entry in essential else None
                )
                if failure.optimizer:
                    self._repeat_update(failure.optimizer, playback, tracer)
            if not tracer.healed:
                self._check_calls(essential, playback)
            with internals.unobserved():
                self._describe(replay, essential, playback)
            replay.batch = batch.tensors or None
            yield replay

    def _choose(
        self, entries: list[Entry], bad: dict[int, Entry], playback: Playback
    ) -> tuple[set[Entry], list[Entry]]:
        """The calls that lead to the failure, and with them those that may, by a way unseen."""
        failure, recent = self.failure, set(self.tape.recent)
        tensors = {id(tensor) for tensor in failure.onset.tensors}
        last = {failure.last_call} | {
            entry
            for entry in entries
            if any(slot and id(slot.tensor()) in tensors for slot in entry.results)
        }
        is_update = failure.onset.subject is Subject.PARAMETER
        possible = {*last, *bad.values(), *playback.undo_log.spoiling}
        possible |= {e for e in entries if e.gave_bad_number and e in recent}
        possible |= {
            e
            for e in entries
            if has_live_graph(e) and not is_update and e.step == failure.onset.step
        }
        with internals.unobserved():
            return (
                set(dependencies(entries, last.__contains__, set())),
                dependencies(entries, possible.__contains__, {*bad}),
            )

    def _restore_buffers(self, entries: list[Entry], playback: Playback, tracer: Tracer) -> None:
        """Stand in for the old values of buffers that were too large to copy."""
        copied = {id(t) for entry in entries if entry.state for t, _ in entry.state.tensors}
        large = [t for t in self.failure.onset.tensors if id(t) not in copied]
        make_finite(large, tracer.marks, playback.rollback)

    def _repeat_update(
        self, optimizer: torch.optim.Optimizer, playback: Playback, tracer: Tracer
    ) -> None:
        playback.cleanup.callback(optimizer_state(optimizer).restore)
        playback.is_approximate = True
        tracer.begin_step(self.failure.onset.step + 1)
        tracer.caller = Caller.of(self.failure.optimizer_stack)
        repeat_update(optimizer, tracer.marks, playback.rollback)

    def _check_calls(self, essential: set[Entry], playback: Playback) -> None:
        is_loss = self.failure.onset.subject is Subject.LOSS
        for entry, error in playback.errors.items():
            # A bad loss is explained even if its backward pass cannot be run again.
            if (
                entry in essential
                and playback.agreements[entry]
                and not (is_loss and playback.roots and entry is self.failure.last_call)
            ):
                why = (
                    str(error) if isinstance(error, Unavailable) else f"it raised {describe(error)}"
                )
                raise NotRepeatable(why)

    def _describe(self, replay: Replay, essential: set[Entry], playback: Playback) -> None:
        failure, counterpart = self.failure, playback.counterparts.of
        onset = failure.onset
        replay.error = (
            playback.errors.get(failure.last_call) if onset.error and failure.last_call else None
        )
        replay.is_whole = bool(failure.optimizer) or (
            bool(playback.roots) and failure.last_call not in playback.errors
        )
        checked = essential - playback.errors.keys()
        replay.agreement = max(
            (playback.agreements.get(e, Agreement.SAME) for e in checked), default=Agreement.SAME
        )
        replay.caveats += [APPROXIMATE] * playback.is_approximate
        replay.caveats += [EAGER] * any(internals.is_compiled(entry.callee) for entry in essential)
        if onset.subject is Subject.PARAMETER:
            replay.named[onset.subject] = dict(zip(onset.symptom.names, onset.tensors, strict=True))
            return
        is_withheld = onset.subject is Subject.WITHHELD_LOSS
        replay.losses = [*map(counterpart, onset.tensors)] if is_withheld else playback.roots
        replay.named[Subject.BUFFER] = {
            n: counterpart(t) for n, t in self.registry.buffers().items()
        }
        leaves = {name: counterpart(leaf) for name, leaf in failure.leaves.items()}
        replay.named[Subject.GRADIENT] = gradients_of(leaves)


class _Batch:
    """The data of a step: what enters its graph from outside."""

    def __init__(self) -> None:
        self.tensors: Named = {}
        self._seen: set[object] = set()

    def add(self, entry: Entry, playback: Playback) -> None:
        if not (
            entry.raised or entry.nodes or any(slot and slot.has_graph for slot in entry.results)
        ):
            return
        frame = Caller.of(entry.stack[-1:]).frame
        where = f" at {Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
        callee = (
            type(entry.callee).__name__
            if isinstance(entry.callee, nn.Module)
            else torch_name(getattr(entry.func, "__name__", "call"))
        )
        for position, slot in enumerate(entry.inputs):
            if slot.has_graph or slot in self._seen:
                continue
            self._seen.add(slot)
            if is_plain(tensor := playback.value_of(slot)) and not isinstance(tensor, nn.Parameter):
                name = unique(f"input {position} of {callee}{where}", set(self.tensors))
                self.tensors[name] = tensor.detach().to("cpu", copy=True)


def trace_survivors(
    entries: list[Entry],
    makers: set[Entry],
    memory: set[int],
    registry: ModuleRegistry,
    known: LastingMarks,
) -> None:
    """Find where bad values that are still in use were born, and add that to `known`."""
    tracer = Tracer(registry)
    playback = Playback(entries, tracer)
    # The loop may be within a checkpointed block, which counts the tensors that are saved.
    with (
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        playback.running(known),
    ):
        with internals.unobserved():
            needed = dependencies(entries, makers.__contains__, memory)
        with tracer.tracing():
            playback.play(needed, lambda entry: None)
    with internals.unobserved():
        for tensor in playback.confirmed:
            known.keep(tensor, tracer.marks.of(tensor))


def _set_gradients_aside(leaves: Named, cleanup: ExitStack) -> None:
    for leaf in leaves.values():
        cleanup.callback(setattr, leaf, "grad", leaf.grad)
        leaf.grad = None
