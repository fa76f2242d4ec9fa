"""A rank's own gradients under FSDP2, which are whole only until they are reduced."""

import math
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from ..instrument import internals
from ..instrument.registry import ModuleRegistry, Named
from ..tracing.ops import floats_in, is_bad
from ..tracing.tracer import Tracer


def capture_gradients(
    weights: Named, registry: ModuleRegistry, tracer: Tracer, cleanup: ExitStack
) -> Named:
    """Have the backward pass fill the result with a scalar for each, bad if the gradient is.

    The gradient is then dropped. So none is reduced, and no rank holds those of the whole model.
    """
    captured: Named = {}

    def capture(name: str, gathered: Tensor) -> None:
        with internals.unobserved():
            bad = [values for values in floats_in(gathered.grad) if is_bad(values)]
            if bad or name not in captured:
                captured[name] = torch.tensor(math.nan if bad else 0.0, device="cpu")
            for values in bad:
                trails = tracer.marks.of(values)
                tracer.marks.write(captured[name], tuple(trail.coarse() for trail in trails))
        gathered.grad = None

    names = {id(weight): name for name, weight in weights.items()}
    for gathered, shard in registry.gathered_weights():
        if id(shard) in names and gathered.requires_grad:
            cleanup.callback(setattr, gathered, "grad", gathered.grad)
            gathered.grad = None
            hook = partial(capture, names[id(shard)])
            cleanup.enter_context(gathered.register_post_accumulate_grad_hook(hook))
    return captured
