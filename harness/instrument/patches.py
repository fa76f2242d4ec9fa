"""Every attribute of torch and NumPy that the engine replaces for a while, and how it does."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from inspect import getattr_static
from types import ClassMethodDescriptorType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch._functorch import apis, eager_transforms
from torch.amp.grad_scaler import GradScaler
from torch.utils.data._utils import fetch, pin_memory, worker

from .distributed import fsdp_group_class


class Patch(NamedTuple):
    owner: Any
    name: str


# The events of a step.
BACKWARD = [Patch(Tensor, "backward"), Patch(torch.autograd, "backward")]
AUTOGRAD_GRAD = [Patch(torch.autograd, "grad")]
FUNC_GRAD = [Patch(eager_transforms, "grad_and_value_impl")]
MAKE_OPTIMIZER = [Patch(torch.optim.Optimizer, "__init__")]
SCALE_LOSS = [Patch(GradScaler, "scale")]
FETCH_BATCH = [
    Patch(fetch._MapDatasetFetcher, "fetch"),
    Patch(fetch._IterableDatasetFetcher, "fetch"),
]
PIN_BATCH = [Patch(pin_memory, "pin_memory")]
WORKER_LOOP = [Patch(worker, "_worker_loop")]

# Calls that the recorder keeps whole, since the ops within do not add up to them.
CALL_MODULE = [Patch(nn.Module, "__call__")]
CALL_TORCHSCRIPT = [Patch(torch.ScriptFunction, "__call__"), Patch(torch.ScriptMethod, "__call__")]
APPLY_FUNCTION = [Patch(torch.autograd.Function, "apply")]
APPLY_TRANSFORM = [Patch(apis, "vmap_impl")]
MAKE_JACOBIAN = [Patch(torch.func, name) for name in ("jacrev", "jacfwd", "hessian")]
COMPILE = [Patch(torch, "compile")]

# It makes a tensor, and no function mode sees it.
FROM_NUMPY = [Patch(torch, "from_numpy")]

# These touch every gradient, and cannot spoil one that was found finite.
GRADIENT_CHORES = [
    Patch(torch.optim.Optimizer, "zero_grad"),
    Patch(nn.Module, "zero_grad"),
    Patch(nn.utils, "clip_grad_norm_"),
    Patch(nn.utils, "clip_grad_value_"),
    Patch(nn.utils, "clip_grads_with_norm_"),
    Patch(GradScaler, "unscale_"),
    Patch(GradScaler, "update"),
]

# Layers ask this before they take a fused path, and any function mode makes it say no to that.
HAS_TORCH_FUNCTION = [Patch(torch.overrides, "has_torch_function")]

# NumPy's error settings. The script sees and sets its own, and the engine's lie beneath them.
SET_NUMPY_MODES, GET_NUMPY_MODES = [Patch(np, "seterr")], [Patch(np, "geterr")]
SET_NUMPY_CALLBACK, GET_NUMPY_CALLBACK = [Patch(np, "seterrcall")], [Patch(np, "geterrcall")]
ENTER_NUMPY_MODES = [Patch(np.errstate, "__enter__")]
LEAVE_NUMPY_MODES = [Patch(np.errstate, "__exit__")]

# A replay goes without DDP's all-reduce, and without DataParallel's threads.
DDP_FORWARD = [Patch(nn.parallel.DistributedDataParallel, "forward")]
APPLY_REPLICAS = [Patch(nn.DataParallel, "parallel_apply")]

SAVE, LOAD = [Patch(torch, "save")], [Patch(torch, "load")]

UNPICKLE_MODULE = [Patch(nn.Module, "__setstate__")]
SET_ANOMALY_MODE = [Patch(torch, "set_anomaly_enabled")]
SET_SEED = [Patch(torch, "manual_seed"), Patch(torch.random, "manual_seed")]
SET_GPU_SEED = [Patch(torch.cuda, "manual_seed"), Patch(torch.cuda, "manual_seed_all")]
SEED_FROM_SYSTEM = [Patch(torch, "seed"), Patch(torch.random, "seed")]
SEED_GPU_FROM_SYSTEM = [Patch(torch.cuda, "seed"), Patch(torch.cuda, "seed_all")]
SET_NUMPY_SEED = [Patch(np.random, "seed")]
MAKE_NUMPY_GENERATOR = [Patch(np.random, "default_rng")]
NUMPY_ENTROPY = [Patch(np.random.bit_generator, "randbits")]
SAVE_FILE = [Patch(torch.serialization, "_open_zipfile_writer")]


def gather_weights() -> list[Patch]:
    """FSDP2's, if that has been imported."""
    group = fsdp_group_class()
    return [Patch(group, name) for name in ("unshard", "wait_for_unshard") if group]


@contextmanager
def intercepted(patches: Iterable[Patch], around: Callable[..., Any]) -> Iterator[None]:
    """Send calls of each attribute to `around(original, *args, **kwargs)`."""
    with ExitStack() as stack:
        for owner, name in patches:
            if name in vars(owner):
                stack.callback(setattr, owner, name, vars(owner)[name])
            else:
                stack.callback(delattr, owner, name)
            setattr(owner, name, _replacement(owner, name, around))
        yield


def wrapped(original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    return replacement


def _replacement(owner: Any, name: str, around: Callable[..., Any]) -> Any:
    found = getattr_static(owner, name)
    if not isinstance(found, classmethod | ClassMethodDescriptorType):
        return wrapped(getattr(owner, name), around)

    def replacement(cls: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(found.__get__(None, cls), *args, **kwargs)

    return classmethod(replacement)
