"""Watching a training loop that is not ours, through its calls of `backward` and `step`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import internals
from .checks import Onset, StepChecker
from .leaves import gradients_of, leaves_of
from .patches import intercepted
from .registry import ModuleRegistry, Named


class LoopWatcher:
    """Counts each `backward()` as a step and checks it.

    `on_onset` is called at the first bad value, and `on_step` after each good backward pass.
    """

    def __init__(
        self,
        registry: ModuleRegistry,
        checker: StepChecker,
        on_onset: Callable[[Onset], None],
        on_step: Callable[[], None],
    ) -> None:
        self._registry, self._checker = registry, checker
        self._on_onset, self._on_step = on_onset, on_step
        self._leaves: list[Tensor] | None = None  # a list during a backward pass
        self._scaled: tuple[Any, float] | None = None
        self._optimized: set[int] = set()
        self._trained: Named = {}  # the last step's weights
        self._others: Named = {}  # and its other leaves

    @contextmanager
    def installed(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(intercepted(Tensor, "backward", self._backward))
            stack.enter_context(intercepted(torch.autograd, "backward", self._backward))
            stack.enter_context(intercepted(torch.amp.GradScaler, "scale", self._scale))
            stack.enter_context(register_optimizer_step_post_hook(self._after_optimizer))
            stack.enter_context(_without_anomaly_mode())
            yield

    def adopt(self, optimizer: Optimizer) -> list[Tensor]:
        """Count the optimizer's tensors as weights, and return them."""
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        self._optimized.update(map(id, weights))
        return weights

    def check_weights(self) -> Onset | None:
        """Look for damage done since the last backward pass, by code that no hook sees."""
        return self._checker.after_update(self._trained)

    def _scale(self, scale: Callable[..., Any], scaler: torch.amp.GradScaler, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        self._scaled = outputs, scaler.get_scale()
        return scaled

    def _backward(self, backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        given = args[0] if args else kwargs["tensors"]
        if self._leaves is not None:
            if internals.running_node():  # reentrant checkpointing runs a graph of its own
                self._leaves += [w for w in leaves_of(_listed(given)) if self._is_weight(w)]
            return backward(*args, **kwargs)

        leaves = self._leaves = leaves_of(_listed(given))
        try:
            backward(*args, **kwargs)
        finally:
            self._leaves = None
        if onset := self._check_updates_by_hand() or self._check_backward(given, leaves):
            self._on_onset(onset)
        return self._on_step()

    def _check_updates_by_hand(self) -> Onset | None:
        is_checked = self._optimized.issuperset(map(id, self._trained.values()))
        return None if is_checked else self.check_weights()

    def _check_backward(self, roots: Any, leaves: list[Tensor]) -> Onset | None:
        if self._registry.is_stale or self._checker.steps == 0:
            self._registry.refresh()
        unscaled, scale = self._scaled or (roots, 1.0)
        self._scaled = None
        found = [leaf for leaf in leaves if self._is_weight(leaf)] or leaves
        weights = self._registry.weights(found)
        # The rest are inputs, as in a gradient penalty, or bare tensors that are trained by hand.
        rest = [] if len(found) == len(leaves) else [x for x in leaves if not self._is_weight(x)]
        others = {f"tensor {i} of shape {list(x.shape)}": x for i, x in enumerate(rest)}
        kept = {name: x for name, x in others.items() if self._others.get(name) is x}
        onset = self._checker.after_backward(
            _total(_listed(unscaled)),
            gradients_of(weights.all),
            self._registry.buffers(),
            scale,
            other_gradients=gradients_of(others),
            earlier_weights={**self._trained, **kept} if kept else self._trained,
        )
        self._trained, self._others = weights.finite, others
        return onset

    def _after_optimizer(self, optimizer: Optimizer, *_: object) -> None:
        weights = self._registry.weights(self.adopt(optimizer))
        if self._checker.steps and (onset := self._checker.after_update(weights.finite)):
            self._on_onset(onset)
        self._checker.updates += 1

    def _is_weight(self, leaf: Tensor) -> bool:
        return id(leaf) in self._optimized or isinstance(leaf, nn.Parameter)


@contextmanager
def _without_anomaly_mode() -> Iterator[None]:
    """It would raise at any NaN in a backward pass, before one can see whether that does harm."""
    with (
        torch.autograd.set_detect_anomaly(False),
        intercepted(torch, "set_anomaly_enabled", lambda *_: None),
    ):
        yield


def _listed(tensors: Any) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        return [tensors]
    return [leaf for leaf in internals.tree_leaves(tensors) if isinstance(leaf, Tensor)]


def _total(roots: list[Tensor]) -> Tensor:
    """The loss, as one scalar."""
    if len(roots) == 1 and roots[0].ndim == 0:
        return roots[0]
    return sum((root.detach().float().sum().cpu() for root in roots), torch.zeros(()))
