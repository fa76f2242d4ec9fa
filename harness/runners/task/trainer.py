"""The training loop that every task shares."""

import inspect
import os
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ...core.errors import UsageError
from ...core.journal import Step
from ...core.scenario import Scenario
from ...instrument.checks import Onset, StepChecker
from ...instrument.exceptions import may_come_from_nan, names_non_finite
from ...instrument.leaves import gradients_of
from ...instrument.registry import ModuleRegistry, Named
from .. import seeding as randomness
from .batches import endless, to_device
from .building import build, import_targets

_AUTOCAST = {"bf16": torch.bfloat16, "fp16": torch.float16}
_LARGEST_KEPT_BUFFER = 2**16  # a larger one is most likely a constant, and costly to copy


class Trainer:
    """One seed of one variant, built and ready to take steps.

    Before each step it keeps the little that the step changes ahead of its update, so that a
    failing step can be repeated.
    """

    def __init__(
        self, config: Scenario, seed: int, device: str, sink: Callable[[Step], None] | None = None
    ) -> None:
        self.config, self.device = config, torch.device(device)
        _reset_process(config.threads, self.device)
        import_targets([config.task, config.optimizer, config.scheduler])
        randomness.seed_everything(seed)
        self.task: Any = build(config.task)
        check_task(self.task)
        torch.autograd.set_detect_anomaly(False)  # a task that asks for it would raise too early
        self.task.to(self.device).train()
        self.optimizer: torch.optim.Optimizer = build(config.optimizer, self.task.parameters())
        self.initial_rates = self.rates()
        self.scheduler = build(config.scheduler, self.optimizer) if config.scheduler else None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=config.precision == "fp16")
        self.registry, self.checker = ModuleRegistry(self.task), StepChecker(sink)
        # Variants whose building takes different draws still share those of training.
        randomness.seed_everything(randomness.derive(seed, "training"))
        generator = torch.Generator().manual_seed(randomness.derive(seed, "batches"))
        self.batches = endless(self.task, generator)
        self.batch: Any = None
        self.random_state: dict[str, Any] = {}
        self.kept_buffers: Named = {}
        self._take_stock()

    def train(self, until: int) -> Onset | None:
        """Take steps until step `until` is next, or one fails."""
        while self.checker.steps < until:
            if onset := self.draw() or self.step():
                return onset
        return None

    def draw(self) -> Onset | None:
        self.batch = None
        try:
            self.batch = next(self.batches)
        except Exception as error:
            return self._suspect(error)
        return None

    def step(self) -> Onset | None:
        """Train on the drawn batch. An exception that a NaN may have caused is an onset too."""
        self.random_state = randomness.torch_state(self.device)
        self.kept_buffers = {
            name: buffer.detach().clone()
            for name, buffer in self.registry.buffers().items()
            if buffer.numel() <= _LARGEST_KEPT_BUFFER
        }
        try:
            return self._differentiate() or self._update()
        except Exception as error:
            return self._suspect(error)

    def score(self) -> float | None:
        if not hasattr(self.task, "score"):
            return None
        self.task.eval()
        try:
            with torch.no_grad():
                return float(self.task.score())
        except Exception as error:
            if isinstance(error, UsageError) or not names_non_finite(error):
                raise
            traceback.print_exc()
            return float("nan")

    def rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self.optimizer.param_groups]

    def close(self) -> None:
        """Hand on the last step, and stop any DataLoader workers."""
        self.checker.flush()
        self.batches.close()

    def _differentiate(self) -> Onset | None:
        batch = self.batch if self.device.type == "cpu" else to_device(self.batch, self.device)
        for weight in self._weights.all.values():
            weight.grad = None
        with self._autocast():
            loss = self.task(batch)
        if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
            raise _not_a_loss(self.task, loss)
        self.scaler.scale(loss).backward()
        if self.checker.steps == 0:  # lazy modules have only now made their tensors
            self._take_stock()
        return self.checker.after_backward(
            loss.squeeze() if loss.ndim else loss,
            gradients_of(self._weights.all),
            self.registry.buffers(),
            self.scaler.get_scale(),
        )

    def _update(self) -> Onset | None:
        if self.config.clip_grad_norm is not None:
            self.scaler.unscale_(self.optimizer)
            nn.utils.clip_grad_norm_(self._weights.all.values(), self.config.clip_grad_norm)
        scale = self.scaler.get_scale()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.scaler.get_scale() < scale:  # the scaler skipped this update
            return None
        if onset := self.checker.after_update(self._weights.finite):
            return onset
        self.checker.updates += 1
        if self.scheduler:
            self.scheduler.step()
        return None

    def _autocast(self) -> AbstractContextManager[Any]:
        dtype = _AUTOCAST.get(self.config.precision)
        return torch.autocast(self.device.type, dtype) if dtype else nullcontext()

    def _take_stock(self) -> None:
        self.registry.refresh()
        self._weights = self.registry.weights(list(self.task.parameters()))

    def _suspect(self, error: Exception) -> Onset:
        if isinstance(error, UsageError) or not may_come_from_nan(error):
            raise error
        return self.checker.raised(error)


def check_task(task: Any) -> None:
    """Check a task, or its class, against the protocol."""
    kind = task if isinstance(task, type) else type(task)
    if not issubclass(kind, nn.Module):
        raise UsageError(f"{_where(kind)} must be a torch.nn.Module to serve as a task")
    for method, argument in [("batches", "generator"), ("forward", "batch")]:
        if getattr(kind, method, None) in (None, nn.Module.forward):
            raise UsageError(f"{_where(kind)} needs a method {method}(self, {argument})")


def _not_a_loss(task: nn.Module, loss: object) -> UsageError:
    if not isinstance(loss, Tensor):
        problem = f"it returned a {type(loss).__name__}"
    elif loss.numel() != 1:
        problem = f"its result has shape {list(loss.shape)}. Reduce it, as with .mean()"
    else:
        problem = "its result has no gradient. Look for .detach(), .item() or no_grad"
    return UsageError(f"forward of {_where(type(task))} must return a scalar loss, but {problem}")


def _where(kind: type) -> str:
    with suppress(TypeError, OSError):
        return f"{kind.__name__} in {inspect.getfile(kind)}"
    return kind.__name__


def _reset_process(threads: int, device: torch.device) -> None:
    """Fix the threads and determinism, and undo the defaults that a task may have changed."""
    torch.set_num_threads(threads)
    torch.set_default_dtype(torch.float32)
    torch.set_grad_enabled(True)
    if device.type == "cuda":
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.benchmark = False
