"""`watch`, for one's own training loop or notebook."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, NoReturn

from ..core.diagnosis import Diagnosis, NonFiniteError
from ..replay.experiments import choose_origin

if TYPE_CHECKING:
    from torch import nn
    from torch.optim import Optimizer


@contextmanager
def watch(
    model: "nn.Module",
    *optimizers: "Optimizer",
    trace_from: int | None = 0,
    log: bool = False,
) -> Iterator[None]:
    """Check every `backward()` and update, and raise NonFiniteError at the first bad one.

    A loop cannot be run again, so the origin is found only if the failing step is traced as it
    happens, which takes several times as long. Steps before `trace_from` are only watched, at
    little cost; None traces nothing. For several models, pass an `nn.ModuleDict` of them.

    With `log=True`, each step's metrics and the diagnosis go to the active MLflow run.
    """
    import torch

    from ..instrument.registry import ModuleRegistry
    from ..replay.loop import Observer

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"watch takes an nn.Module first, not a {type(model).__name__}")

    def fail(found: list[Diagnosis]) -> NoReturn:
        diagnosis = choose_origin(found)
        if not observer.is_tracing:
            diagnosis = diagnosis.noting(
                f"This step was not traced. Run the loop again with trace_from={diagnosis.step}."
            )
        if logger:
            logger.diagnosis = diagnosis
        raise NonFiniteError(diagnosis)

    with ExitStack() as stack:
        logger = None
        if log:
            from ..store.active_run import ActiveRunLogger

            logger = stack.enter_context(ActiveRunLogger())
        observer = Observer(
            ModuleRegistry(model), fail, logger.write if logger else None, trace_from
        )
        for optimizer in optimizers:
            observer.watcher.adopt(optimizer)
        if trace_from is not None:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(observer.installed())
        try:
            yield
        except NonFiniteError:
            raise
        except Exception as error:
            if found := observer.conclude(error if observer.is_tracing else None):
                fail(found)
            raise
        if found := observer.conclude():
            fail(found)
