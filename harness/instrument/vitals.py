"""Whether training still gets anywhere, and what its first steps gave. Only `fix` asks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from weakref import ref

from torch import Tensor

from ..core.examination import Sample, Vitals
from ..core.journal import Step
from . import internals
from .distributed import local
from .norms import is_plain
from .registry import Named

_SAMPLED_STEPS = 16
_SAMPLED_ELEMENTS = 8192


class VitalsLog:
    """It follows the first checker that reports. Later ones belong to a diagnosis."""

    def __init__(self) -> None:
        self._checker: ref[object] | None = None
        self._samples: dict[int, Sample] = {}
        self._norms: dict[str, float] = {}
        self._zero_since: dict[str, int | None] = {}
        self._last_update: int | None = None
        self._step = 0

    def after_backward(self, checker: object, step: Step, gradients: Named, scale: float) -> None:
        if not self._follows(checker):
            return
        self._step = step.step
        for name, norm in zip(step.layers, step.layer_norms, strict=True):
            since = self._zero_since.get(name)
            self._zero_since[name] = None if norm else step.step if since is None else since
        if step.step < _SAMPLED_STEPS and math.isfinite(step.loss + step.grad_norm):
            sample = tuple(value / scale for value in _sampled(gradients))
            self._samples[step.step] = Sample(step.step, step.loss, sample)

    def after_update(self, checker: object, weights: Named, norms: Sequence[float]) -> None:
        if self._follows(checker):
            pairs = zip(weights.items(), norms, strict=True)
            now = {name: _checksum(weight, norm) for (name, weight), norm in pairs}
            if any(self._norms.get(name, norm) != norm for name, norm in now.items()):
                self._last_update = self._step
            self._norms |= now

    def vitals(self) -> Vitals:
        return Vitals(tuple(self._samples.values()), self._last_update, self._zero_since)

    def _follows(self, checker: object) -> bool:
        self._checker = self._checker or ref(checker)
        return self._checker() is checker


logs: list[VitalsLog] = []


@contextmanager
def logging_vitals() -> Iterator[VitalsLog]:
    logs.append(VitalsLog())
    try:
        yield logs[-1]
    finally:
        logs.pop()


def _checksum(weight: Tensor, norm: float) -> float:
    """In half precision, a norm has too few digits to show an update."""
    if weight.element_size() > 2 or not is_plain(weight := local(weight)):
        return norm
    with internals.unobserved():
        return float(weight.detach().float().sum())


def _sampled(gradients: Named) -> list[float]:
    """The same share of each tensor, so that each weighs as it does in the whole."""
    with internals.unobserved():
        dense = [g.detach() for g in map(local, gradients.values()) if is_plain(g)]
        stride = sum(g.numel() for g in dense) // _SAMPLED_ELEMENTS | 1
        parts = (g.flatten()[::stride].real for g in dense)
        return [value for part in parts for value in part.tolist()]
