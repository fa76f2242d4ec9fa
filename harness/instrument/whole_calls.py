"""Recording a call as one entry: saving what it may change, and learning what it does change."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import internals
from .entries import Entry
from .objects import is_not_standard
from .random_state import PythonRandomState, RandomState
from .state import StateIndex
from .tape import Tape

_MOST_CALLEES = 256


@dataclass(slots=True)
class Callee:
    target: Any  # a module, a function, or the class of an autograd Function
    index: StateIndex
    calls: int = 1
    draws_in_python: bool = False
    writes_inputs: bool = False

    @property
    def is_inspected(self) -> bool:
        """Looking for state is slow, so it is done at ever rarer calls."""
        return self.calls.bit_count() == 1


class Callees:
    def __init__(self) -> None:
        self._by_id: dict[int, Callee] = {}

    def of(self, func: Callable[..., Any], args: tuple[Any, ...]) -> Callee:
        """What `func(*args)` runs, counting this call."""
        target = args[0] if args and callable(args[0]) else getattr(func, "__self__", func)
        callee = self._by_id.get(id(target))
        if callee is None:
            if len(self._by_id) == _MOST_CALLEES:
                self.forget()
            return self._by_id.setdefault(id(target), Callee(target, StateIndex(target)))
        callee.calls += 1
        if callee.is_inspected:
            callee.index = StateIndex(target)
        return callee

    def forget(self) -> None:
        self._by_id.clear()


class WholeCall:
    """Fills in `entry`. It is made just before the call, and ended just after."""

    def __init__(self, entry: Entry, callee: Callee, tape: Tape) -> None:
        self._entry, self._callee, self._tape = entry, callee, tape
        may_draw = callee.is_inspected and not callee.index.is_plain_torch
        entry.random = RandomState.save(with_python=callee.draws_in_python or may_draw)
        entry.state = callee.index.save()
        for value in tape.opaque:
            entry.state.add(value, is_not_standard)
        entry.callee, entry.is_repeatable = callee.target, entry.state.is_complete
        self._given = [t for slot in entry.inputs if (t := slot.tensor()) is not None]
        self._versions = [*map(internals.version_of, self._given)]
        may_write = callee.writes_inputs or callee.calls == 1
        self._planned = [*map(tape.plan_write, self._given)] if may_write else None
        self._first_node = internals.next_node_number()

    def end(self) -> None:
        entry, callee = self._entry, self._callee
        entry.nodes = range(self._first_node, internals.next_node_number())
        if entry.random and entry.random.python and not callee.draws_in_python:
            callee.draws_in_python = entry.random.python != PythonRandomState.save()
        if (versions := [*map(internals.version_of, self._given)]) != self._versions:
            callee.writes_inputs = True
            self._note_writes([i for i, then in enumerate(self._versions) if versions[i] != then])

    def _note_writes(self, changed: list[int]) -> None:
        entry, planned = self._entry, self._planned
        entry.writes = tuple(
            planned[i] if planned else self._tape.plan_write(self._given[i]) for i in changed
        )
        for write in entry.writes:
            if write.target is not None and (planned is None or write.before is None):
                write.before, entry.is_repeatable = None, False  # the old values are gone
