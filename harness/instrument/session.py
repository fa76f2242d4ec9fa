"""The session that watches a loop which is not ours, through its calls of torch."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from . import internals, patches
from .checks import Onset, StepChecker, Subject
from .entries import Entry
from .exceptions import may_come_from_nan
from .leaves import gradients_of, leaves_of, roots_of
from .norms import is_finite
from .patches import intercepted
from .recorder import Recorder
from .registry import ModuleRegistry, Named
from .roles import Stack, record_stack


@dataclass(frozen=True)
class Failure:
    """An onset, with what it takes to replay its step from the tape."""

    onset: Onset
    last_call: Entry | None = None  # that ran the backward pass, or raised
    leaves: Named = field(default_factory=dict)  # of that backward pass
    optimizer: Optimizer | None = None  # whose update spoilt the weights
    optimizer_stack: Stack = field(default_factory=list)


class Listener(Protocol):
    def failed(self, failure: Failure) -> None: ...
    def stepped(self) -> None: ...


class Session:
    """Records the loop, counts each `backward()` as a step, and checks steps and updates.

    If the listener returns from a failure, the loop goes on, without that step's bad gradients.
    """

    def __init__(
        self, registry: ModuleRegistry, checker: StepChecker, recorder: Recorder, listener: Listener
    ) -> None:
        self._registry, self._checker, self._recorder = registry, checker, recorder
        self._listener = listener
        self._leaves: list[Tensor] | None = None  # a list during a backward pass
        self._scaled: tuple[Any, float] | None = None
        self._optimized: set[int] = set()
        self._trained: Named = {}  # the last step's weights
        self._others: Named = {}  # and its other leaves
        self._updating: tuple[int, Callable[[], None]] | None = None  # who, and how to resume
        self._has_failed = False  # at the last backward pass

    @contextmanager
    def installed(self) -> Iterator[None]:
        recorder, eager = self._recorder, torch.compiler.disable
        whole_calls = patches.CALL_TORCHSCRIPT + patches.APPLY_FUNCTION + patches.APPLY_TRANSFORM
        with ExitStack() as stack:
            for targets, around in [
                (patches.BACKWARD, eager(self._backward)),
                (patches.SCALE_LOSS, eager(self._scale)),
                (patches.FETCH_BATCH, self._fetch),
                (patches.CALL_MODULE, self._call_module),
                (patches.COMPILE, self._compile),
                (whole_calls, recorder.record_whole),
                (patches.FROM_NUMPY, recorder.record_unseen_op),
                (patches.GRADIENT_CHORES, recorder.unrecorded),
            ]:
                stack.enter_context(intercepted(targets, around))
            stack.enter_context(register_optimizer_step_pre_hook(eager(self._before_update)))
            stack.enter_context(register_optimizer_step_post_hook(eager(self._after_update)))
            stack.enter_context(without_anomaly_mode())
            stack.callback(self._checker.flush)
            stack.callback(recorder.stop)
            recorder.start()
            yield

    def adopt(self, optimizer: Optimizer) -> list[Tensor]:
        """Count the optimizer's tensors as weights, and return them."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._optimized.update(map(id, weights))
        return weights

    def find_last_failure(self, error: BaseException | None) -> Failure | None:
        """One that only shows now that the loop has ended, or that `error` may turn out to be."""
        if onset := self._recorder.unrecorded(self._check_weights):
            return Failure(onset)
        if error is None or not self._recorder.unrecorded(may_come_from_nan, error):
            return None
        raisers = [e for e in self._recorder.tape.entries if e.raised == (type(error), id(error))]
        return Failure(self._checker.raised(error), raisers[-1] if raisers else None)

    def withheld(self, losses: list[Tensor], goes_on: bool) -> None:
        """The loop has kept a bad loss from `backward()`. To skip it is no failure."""
        if goes_on:
            self._checker.skipped_steps += 1
        else:
            onset = self._recorder.unrecorded(self._check_weights) or self._checker.gave_up(losses)
            self._listener.failed(Failure(onset))

    def _call_module(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (self._recorder.open_call and not self._registry.is_stale):
            return call(*args, **kwargs)
        self._registry.note_call(args[0])
        if self._registry.is_stale:  # the last moment at which buffers are as they were made
            self._take_stock()
        return self._recorder.record_whole(call, *args, **kwargs)

    def _take_stock(self) -> None:
        self._recorder.unrecorded(self._registry.refresh)
        self._recorder.callees.forget()  # which would keep a discarded model alive

    def _compile(self, compile_: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Have compiled code recorded as one call, which the mode then stays out of."""
        if not args and "model" not in kwargs:
            return partial(self._compile, compile_, **kwargs)  # as a decorator with options
        compiled = compile_(*args, **kwargs)
        if isinstance(compiled, nn.Module):
            return compiled
        return patches.wrapped(compiled, self._recorder.record_whole)

    def _fetch(self, fetch: Callable[..., Any], /, *args: Any) -> Any:
        was_fetching, self._recorder.is_fetching = self._recorder.is_fetching, True
        try:
            return fetch(*args)
        finally:
            self._recorder.is_fetching = was_fetching

    def _scale(self, scale: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        self._scaled = outputs, scaler.get_scale()
        return scaled

    def _backward(self, backward: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        if self._recorder.is_replaying:
            return backward(*args, **kwargs)
        if self._leaves is not None:
            if internals.running_node():  # reentrant checkpointing runs a graph of its own
                self._leaves += filter(self._is_weight, leaves_of(roots_of(args, kwargs)))
            return backward(*args, **kwargs)

        call = self._recorder.record_backward(backward, args, kwargs)
        resume, roots = self._recorder.pause(), roots_of(args, kwargs)
        try:
            leaves = self._leaves = leaves_of(roots)
            try:
                backward(*args, **kwargs)
            except Exception as error:
                if call:
                    call.raised = type(error), id(error)
                raise
            finally:
                self._leaves = None
            self._end_step(call, roots, leaves)
        finally:
            resume()
        return self._listener.stepped()

    def _end_step(self, call: Entry | None, roots: list[Tensor], leaves: list[Tensor]) -> None:
        try:
            failure = self._check_updates_by_hand() or self._check_backward(call, roots, leaves)
            self._has_failed = failure is not None
            if failure:
                self._listener.failed(failure)
        finally:
            self._recorder.end_step(self._checker.steps)

    def _check_weights(self) -> Onset | None:
        """Look for damage done since the last backward pass, by code that no hook sees."""
        return self._checker.after_update(self._trained)

    def _check_updates_by_hand(self) -> Failure | None:
        is_checked = self._optimized.issuperset(map(id, self._trained.values()))
        return Failure(onset) if not is_checked and (onset := self._check_weights()) else None

    def _check_backward(
        self, call: Entry | None, roots: list[Tensor], leaves: list[Tensor]
    ) -> Failure | None:
        if self._registry.is_stale or self._checker.steps == 0:
            self._registry.refresh()
        unscaled, scale = self._scaled or (roots, 1.0)
        self._scaled = None
        found = [leaf for leaf in leaves if self._is_weight(leaf)] or leaves
        weights = self._registry.weights(found)
        self._recorder.tape.fit_budget_to(weights.nbytes)
        # The rest are inputs, as in a gradient penalty, or bare tensors that are trained by hand.
        rest = [] if len(found) == len(leaves) else [x for x in leaves if not self._is_weight(x)]
        others = {f"tensor {i} of shape {list(x.shape)}": x for i, x in enumerate(rest)}
        kept = {name: x for name, x in others.items() if self._others.get(name) is x}
        onset = self._checker.after_backward(
            _total(roots if unscaled is roots else roots_of([unscaled], {})),
            gradients_of(weights.all),
            self._registry.buffers(),
            scale,
            other_gradients=gradients_of(others),
            earlier_weights={**self._trained, **kept} if kept else self._trained,
        )
        self._trained, self._others = weights.finite, others
        if onset is None:
            return None
        if onset.subject is Subject.PARAMETER:
            return Failure(onset)
        if onset.subject is Subject.LOSS:
            onset = replace(onset, tensors=roots)
        return Failure(onset, call, {**weights.all, **others})

    def _before_update(
        self, optimizer: Optimizer, args: Any, kwargs: Any
    ) -> tuple[Any, Any] | None:
        if self._recorder.is_replaying:
            return None
        self._recorder.spoil_open_call()
        self._pause_for(optimizer)
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._evaluate, optimizer, args[1]), *args[2:]), kwargs
        if callable(closure := kwargs.get("closure")):
            return args, {**kwargs, "closure": partial(self._evaluate, optimizer, closure)}
        self._drop_bad_gradients(optimizer)
        return None

    def _evaluate(self, optimizer: Optimizer, closure: Any, /, *args: Any, **kwargs: Any) -> Any:
        """An optimizer's closure is the loop's own code, so it is recorded."""
        self._resume_after(optimizer)
        loss = closure(*args, **kwargs)
        self._pause_for(optimizer)
        self._drop_bad_gradients(optimizer)
        return loss

    def _after_update(self, optimizer: Optimizer, *_: object) -> None:
        if self._recorder.is_replaying:
            return
        try:
            self._checker.history.add_update(optimizer)
            weights = self._registry.weights(self.adopt(optimizer))
            if self._checker.steps and (onset := self._checker.after_update(weights.finite)):
                stack = record_stack(sys._getframe(1))
                self._listener.failed(Failure(onset, optimizer=optimizer, optimizer_stack=stack))
            self._checker.updates += 1
        finally:
            self._resume_after(optimizer)

    def _pause_for(self, optimizer: Optimizer) -> None:
        if self._updating is None:  # else this one works within another
            self._updating = id(optimizer), self._recorder.pause()

    def _resume_after(self, optimizer: Optimizer) -> None:
        if self._updating and self._updating[0] == id(optimizer):
            (_, resume), self._updating = self._updating, None
            resume()

    def _drop_bad_gradients(self, optimizer: Optimizer) -> None:
        weights = self.adopt(optimizer) if self._has_failed else []
        if not all(is_finite(weight.grad) for weight in weights if weight.grad is not None):
            for weight in weights:
                weight.grad = None

    def _is_weight(self, leaf: Tensor) -> bool:
        return id(leaf) in self._optimized or isinstance(leaf, nn.Parameter)


@contextmanager
def without_anomaly_mode() -> Iterator[None]:
    """It would raise at any NaN in a backward pass, before one can see whether that does harm."""
    with (
        torch.autograd.set_detect_anomaly(False),
        intercepted(patches.SET_ANOMALY_MODE, lambda *_: None),
    ):
        yield


def _total(roots: list[Tensor]) -> Tensor:
    """The loss, as one scalar."""
    if len(roots) == 1 and roots[0].ndim == 0:
        return roots[0]
    return sum((root.detach().float().sum().cpu() for root in roots), torch.zeros(()))
