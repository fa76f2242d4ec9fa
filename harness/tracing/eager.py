"""Running compiled code eagerly, since a compiled graph hides its ops."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from ..instrument.patches import intercepted


@contextmanager
def eagerly(on_compile: Callable[[], None]) -> Iterator[None]:
    """Make whatever is compiled from here on run eagerly, and report that it was."""
    with ExitStack() as stack:

        def compile_nothing(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            on_compile()
            return original(*args, **kwargs)

        stack.enter_context(intercepted(torch, "compile", compile_nothing))
        # TorchScript would merge the derivatives of several ops into one.
        stack.enter_context(torch.jit.optimized_execution(False))  # type: ignore[attr-defined]
        yield
