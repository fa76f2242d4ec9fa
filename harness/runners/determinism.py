"""Making a run on a GPU repeat bit for bit, as far as torch can."""

import os
from functools import cache, partial
from typing import Any

import torch

_ATTENTION_BACKWARD = [
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward",
]
_libraries: list[torch.library.Library] = []


@cache
def make_deterministic() -> None:
    """For the rest of the process. An op that has no deterministic kernel warns, and still runs."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True, warn_only=True)
    # Otherwise `torch.empty` is filled with NaN, and code fails that does not fail for its user.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cuda.enable_cudnn_sdp(False)  # as strict mode does; it has no such kernel
    _libraries.append(strict_within(_ATTENTION_BACKWARD))


def strict_within(ops: list[str]) -> torch.library.Library:
    """Drop `warn_only` while these ops run, for as long as the result lives.

    Attention's backward has deterministic kernels, but takes them only in strict mode. That mode
    cannot hold throughout, since common layers, such as adaptive pooling, raise in it.
    """
    library = torch.library.Library("aten", "IMPL")
    for name in ops:
        op = getattr(torch.ops.aten, name).default
        # The last stop before a device's kernel, which is thus still free for others to replace.
        library.impl(name, partial(_strictly, op), "BackendSelect", with_keyset=True)
    return library


def _strictly(op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
    is_on = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(is_on)
    try:
        return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)
    finally:
        torch.use_deterministic_algorithms(is_on, warn_only=warn_only)
