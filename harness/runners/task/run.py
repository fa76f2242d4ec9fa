"""One run of a task scenario, from its seed to its result."""

import traceback
from contextlib import closing
from pathlib import Path

from ...core import artifacts
from ...core.diagnosis import Diagnosis
from ...core.errors import describe
from ...core.journal import ONSET, Journal
from ...core.runs import SAFE, RunResult, RunSpec, judge_finite
from ...instrument.checks import Onset
from ...tracing.attribution import untraced
from ..provenance import runtime_provenance
from . import postmortem, snapshots
from .trainer import Trainer


def run_task(spec: RunSpec, folder: Path) -> RunResult:
    """Train, writing steps to `folder` and files to its artifacts folder."""
    config, files = spec.effective, folder / artifacts.FOLDER
    with (
        Journal(folder, files) as journal,
        closing(Trainer(config, spec.seed, spec.device, journal.write)) as trainer,
    ):
        score = diagnosis = cured = None
        if onset := trainer.train(until=config.steps or 0):
            (folder / ONSET).touch()
            diagnosis, cured = _diagnose(spec, trainer, onset, files)
            if onset.step == trainer.checker.steps:
                trainer.checker.record_unfinished_step()
        else:
            score = trainer.score()
        return RunResult(
            "nonfinite" if onset else judge_finite(score, config.min_score),
            score,
            diagnosis,
            cured,
            trainer.checker.skipped_steps,
            provenance=runtime_provenance(),
        )


def _diagnose(
    spec: RunSpec, trainer: Trainer, onset: Onset, files: Path
) -> tuple[Diagnosis, bool | None]:
    try:
        diagnosis, snapshot = postmortem.investigate(spec, trainer, onset)
    except Exception as error:  # the failure is a result, even if it cannot be traced
        traceback.print_exc()
        note = f"Repeating the step raised {describe(error)}"
        diagnosis = None if onset.error else untraced(onset, trainer.checker).noting(note)
        snapshot = None
    if diagnosis is None:
        assert onset.error
        raise onset.error
    if snapshot is None:
        return diagnosis, None
    snapshots.save(snapshot, files / artifacts.SNAPSHOT)
    if spec.variant == SAFE or SAFE not in spec.config["variants"]:
        return diagnosis, None
    try:
        trial = snapshots.for_other_variant(snapshot, diagnosis)
        return diagnosis, postmortem.cures(spec, trial, SAFE)
    except Exception as error:
        return diagnosis.noting(f"Trying the step with {SAFE} raised {describe(error)}"), None
