"""Finding the modules of a script that hands us none."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules import module as hooks
from torch.utils.hooks import RemovableHandle

from . import internals
from .patches import intercepted
from .registry import ModuleRegistry


@contextmanager
def discovering_modules(registry: ModuleRegistry) -> Iterator[None]:
    """Add every module that is built, copied or unpickled to `registry`. Steps pay nothing."""
    pending: list[RemovableHandle] = []

    def add(module: nn.Module, *_: object) -> None:
        registry.add(module)
        if not pending:
            pending.append(hooks.register_module_forward_pre_hook(take_stock))

    def take_stock(*_: object) -> None:
        # The next forward call is the last moment at which buffers are as their owner made them.
        pending.pop().remove()
        registry.refresh()

    def on_buffer(module: nn.Module, name: str, _: object) -> None:
        if name not in internals.own_buffers(module):
            add(module)

    def on_restore(restore: Callable[..., None], module: nn.Module, state: Any) -> None:
        restore(module, state)
        add(module)

    with ExitStack() as stack:
        stack.enter_context(hooks.register_module_parameter_registration_hook(add))
        stack.enter_context(hooks.register_module_module_registration_hook(add))
        stack.enter_context(hooks.register_module_buffer_registration_hook(on_buffer))
        stack.enter_context(intercepted(nn.Module, "__setstate__", on_restore))
        try:
            yield
        finally:
            for handle in pending:
                handle.remove()
