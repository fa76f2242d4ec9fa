"""Running compiled code eagerly, since a compiled graph hides its ops."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ..instrument import internals, patches


@contextmanager
def eagerly() -> Iterator[None]:
    with (
        torch.compiler.set_stance("force_eager"),
        # TorchScript would merge the derivatives of several ops into one.
        torch.jit.optimized_execution(False),  # type: ignore[attr-defined]
        patches.intercepted(patches.CALL_TORCHSCRIPT, _call_unoptimized),
    ):
        yield


def _call_unoptimized(call: Callable[..., Any], scripted: Any, /, *args: Any, **kwargs: Any) -> Any:
    internals.forget_optimized_plan(scripted)
    return call(scripted, *args, **kwargs)
