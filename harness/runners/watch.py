"""`watch`, for one's own training loop or notebook."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NoReturn

from ..core.diagnosis import NonFiniteError

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


@contextmanager
def watch(
    model: "nn.Module | None" = None,
    *optimizers: "Optimizer",
    trace_from: int | None = None,
    log: bool = False,
) -> Iterator[None]:
    """Check every `backward()` and update in the block, and stop at the first that is not finite.

    The failing step is replayed to find the origin. The weights, gradients, buffers and random
    state are then as they were at the failure.

    Args:
        model: What modules and weights are named after. By default, whichever models the block
            calls. For several, pass an `nn.ModuleDict` of them.
        *optimizers: Needed only if they train plain tensors, beside or in place of Parameters.
        trace_from: Trace every op from this step on, which takes several times as long. It is
            for a failure that a replay does not reproduce, and the error then gives the value.
        log: Send each step's metrics, and the diagnosis, to the active MLflow run.

    Raises:
        NonFiniteError: At the failure. Its `diagnosis` holds the step and the origin.
        TypeError: If `model` is no module.
        RuntimeError: With `log=True`, if no MLflow run is active.

    Example:
        >>> with harness.watch():
        ...     trainer.fit(model, loader)
    """
    import torch

    from ..instrument.discovery import discovering_modules, existing_models
    from ..instrument.registry import ModuleRegistry
    from ..replay.diagnose import Finding
    from ..replay.loop import LoopDiagnoser

    if not isinstance(model, torch.nn.Module | None):
        raise TypeError(f"watch takes an nn.Module first, not a {type(model).__name__}")

    def fail(finding: Finding, _: object) -> NoReturn:
        if logger:
            logger.diagnosis = finding.diagnosis
        raise NonFiniteError(finding.diagnosis)

    def how_to_trace(step: int) -> str:
        return f"To trace it as it runs, use harness.watch(trace_from={step})."

    with ExitStack() as stack:
        logger = None
        if log:
            from ..store.active_run import ActiveRunLogger

            logger = stack.enter_context(ActiveRunLogger())
        registry = ModuleRegistry() if model is None else ModuleRegistry(model)
        if model is None:
            registry.add_once_called(existing_models())
            stack.enter_context(discovering_modules(registry))
        sink = logger.write if logger else None
        loop = LoopDiagnoser(registry, fail, how_to_trace, sink, trace_from)
        for optimizer in optimizers:
            loop.session.adopt(optimizer)
        stack.enter_context(loop.watching())
        try:
            yield
        except NonFiniteError:
            raise
        except Exception as error:
            loop.conclude(error)
            raise
        loop.conclude()
