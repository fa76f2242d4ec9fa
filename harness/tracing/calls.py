"""Knowing which torch function the user called, while its low-level ops run."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.overrides import TorchFunctionMode

from ..instrument import internals

_SPELLINGS = {
    "lift_fresh": "from_numpy",  # the one way to make a tensor that no function mode sees
    **dict.fromkeys(["truediv", "rtruediv", "itruediv", "rdiv", "idiv", "true_divide"], "div"),
    **{prefix + op: op for op in ("add", "sub", "mul", "pow", "matmul") for prefix in "ri"},
}
_ENGINE_CALLS = "backward", "grad"  # which run whole graphs, and the user's hooks


class Call(NamedTuple):
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_transformed: bool = False  # by `torch.func`


class Calls(TorchFunctionMode):
    """Keeps the outermost running torch call, and the last one that raised."""

    def __init__(self) -> None:
        super().__init__()
        self.running: Call | None = None
        self.raised: tuple[BaseException, Call] | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.running = call = Call(
            func, args, kwargs or {}, internals.transform_level() is not None
        )
        try:
            return func(*args, **call.kwargs)
        except Exception as error:
            if torch_name(getattr(func, "__name__", "")) not in _ENGINE_CALLS:
                self.raised = error, call
            raise
        finally:
            self.running = None

    def name(self) -> str | None:
        name = self.running and getattr(self.running.func, "__name__", None)
        return torch_name(name) if name and name not in ("__get__", *_ENGINE_CALLS) else None


def torch_name(name: str) -> str:
    """`div` for `/`, `div_` and `_foreach_div` alike."""
    bare = name.removeprefix("_foreach_").partition(".")[0].strip("_")
    return _SPELLINGS.get(bare, bare)
