"""Repeating a failing step under the tracer."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import torch

from ...core.diagnosis import Diagnosis, Origin
from ...core.runs import RunSpec
from ...instrument.checks import Onset
from ...instrument.registry import ModuleRegistry
from ...replay.experiments import choose_origin
from ...replay.loaders import following_workers
from ...tracing.attribution import suspects, untraced
from ...tracing.tracer import Tracer
from . import snapshots
from .snapshots import Snapshot
from .trainer import Trainer

_FINITE = Diagnosis(failed=False)


def investigate(
    spec: RunSpec, trainer: Trainer, onset: Onset
) -> tuple[Diagnosis | None, Snapshot | None]:
    """Diagnose the step at which `trainer` has just failed.

    The snapshot is one that was seen to repeat the failure. There is no diagnosis if the onset is
    an exception that no non-finite value caused.
    """
    watched = untraced(onset, trainer.checker)

    def repeats(diagnosis: Diagnosis) -> bool:
        return diagnosis.symptom == watched.symptom

    def try_snapshot(snapshot: Snapshot | None) -> Diagnosis:
        try:
            return from_snapshot(spec, snapshot) if snapshot else _FINITE
        except snapshots.Mismatch:
            return _FINITE

    # After a bad update the weights are gone, and without a batch there is no step to repeat.
    if onset.what != "parameter" and trainer.batch is not None:
        snapshot = snapshots.after_failure(trainer, onset.step)
        diagnosis = try_snapshot(snapshot)
        # Bad data was made before the step, where only a run from the seed can see it.
        if repeats(diagnosis) and diagnosis.origin and not diagnosis.blames_data:
            return diagnosis, snapshot

    diagnosis, snapshot = from_seed(spec, onset.step)
    if diagnosis.failed and diagnosis.step == onset.step:
        return diagnosis, snapshot if repeats(try_snapshot(snapshot)) else None
    if onset.error:
        return None, None
    return watched.noting(
        "Training again from the seed did not fail at this step, so the task draws on something "
        "that the seed does not fix. Wrap it in harness.watch, which traces the run itself."
    ), None


def from_snapshot(spec: RunSpec, snapshot: Snapshot) -> Diagnosis:
    """Trace one step of `spec`'s variant, on the snapshot's weights and batch."""

    def attempt(heal: Origin | None) -> list[Diagnosis]:
        with closing(Trainer(spec.effective, spec.seed, spec.device)) as trainer:
            snapshots.restore(trainer, snapshot)
            with _tracing(Tracer(trainer.registry, heal), snapshot["step"]) as tracer:
                tracer.begin_forward()
                return _suspects(trainer.step(), trainer, tracer)

    return choose_origin(attempt(None), lambda heal: attempt(heal)[0])


def from_seed(spec: RunSpec, step: int) -> tuple[Diagnosis, Snapshot | None]:
    """Train again up to `step`. Trace that one, its batch, and the building of the task."""
    attempt = partial(_attempt_from_seed, spec, step)
    found, snapshot = attempt(None)
    return choose_origin(found, lambda heal: attempt(heal)[0][0]), snapshot


def cures(spec: RunSpec, snapshot: Snapshot, variant: str) -> bool | None:
    """Whether `variant` gets through the step. None if the weights do not fit it."""
    other = replace(spec, variant=variant)
    with closing(Trainer(other.effective, other.seed, other.device)) as trainer:
        try:
            snapshots.restore(trainer, snapshot)
        except snapshots.Mismatch:
            return None
        return trainer.step() is None


def _attempt_from_seed(
    spec: RunSpec, step: int, heal: Origin | None
) -> tuple[list[Diagnosis], Snapshot | None]:
    tracer = Tracer(ModuleRegistry(), heal)
    with following_workers(tracer):
        with _tracing(tracer, step=0):
            trainer = Trainer(spec.effective, spec.seed, spec.device)
        tracer.registry = trainer.registry
        with closing(trainer):
            if earlier := trainer.train(until=step):
                return [untraced(earlier, trainer.checker)], None
            with _tracing(tracer, step):
                if onset := trainer.draw():
                    return _suspects(onset, trainer, tracer), None
                with tracer.muted():
                    snapshot = snapshots.before_step(trainer)
                tracer.begin_forward()
                return _suspects(trainer.step(), trainer, tracer), snapshot


def _suspects(onset: Onset | None, trainer: Trainer, tracer: Tracer) -> list[Diagnosis]:
    return (suspects(onset, trainer.checker, tracer) if onset else []) or [_FINITE]


@contextmanager
def _tracing(tracer: Tracer, step: int) -> Iterator[Tracer]:
    tracer.begin_step(step)
    with torch.compiler.set_stance("force_eager"):
        tracer.start()
        try:
            yield tracer
        finally:
            tracer.stop()
