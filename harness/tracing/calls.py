"""Knowing which torch function the user called, while its low-level ops run."""

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

_SPELLINGS = {
    "lift_fresh": "from_numpy",  # the one way to make a tensor that no function mode sees
    **dict.fromkeys(["truediv", "rtruediv", "itruediv", "rdiv", "idiv", "true_divide"], "div"),
    **{prefix + op: op for op in ("add", "sub", "mul", "pow", "matmul") for prefix in "ri"},
}


class Calls(TorchFunctionMode):
    """Keeps the outermost running torch call, and the arguments of the last one that raised."""

    def __init__(self) -> None:
        super().__init__()
        self._running: Callable[..., Any] | None = None
        self.raised: tuple[BaseException, Any] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self._running = func
        try:
            return func(*args, **(kwargs or {}))
        except Exception as error:
            self.raised = error, (args, kwargs)
            raise
        finally:
            self._running = None

    def name(self) -> str | None:
        name = getattr(self._running, "__name__", None)
        return torch_name(name) if name and name not in ("__get__", "backward", "grad") else None


def torch_name(name: str) -> str:
    """`div` for `/`, `div_` and `_foreach_div` alike."""
    bare = name.removeprefix("_foreach_").partition(".")[0].strip("_")
    return _SPELLINGS.get(bare, bare)
