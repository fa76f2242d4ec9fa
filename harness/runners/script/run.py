"""One run of a script scenario."""

import os
import sys
from dataclasses import replace
from pathlib import Path

from ...core import artifacts
from ...core.files import find_script
from ...core.runs import RunResult, RunSpec, judge_finite
from .process import run_watched
from .protocol import Answer, Request


def run_script(spec: RunSpec, folder: Path) -> RunResult:
    files = folder / artifacts.FOLDER
    answer = run_spec(spec, journal=folder, artifacts=files, evidence=files)
    diagnosis = answer.diagnosis
    result = RunResult("error", skipped_steps=answer.skipped_steps, provenance=answer.provenance)
    script = spec.effective.script
    if diagnosis is None:
        print(answer.traceback, end="", file=sys.stderr)
        return replace(result, reason=f"{script} crashed: {answer.crash}")
    if diagnosis.failed:
        return replace(result, outcome="nonfinite", diagnosis=diagnosis)
    if answer.steps == answer.skipped_steps == 0:
        return replace(result, reason=f"{script} never called backward()")
    warned = diagnosis if diagnosis.warnings else None
    outcome = judge_finite(answer.score, spec.effective.min_score)
    return replace(result, outcome=outcome, score=answer.score, diagnosis=warned)


def run_spec(
    spec: RunSpec,
    journal: Path | None = None,
    artifacts: Path | None = None,
    evidence: Path | None = None,
) -> Answer:
    config = spec.effective
    assert config.script
    request = Request(
        str(find_script(config.script, spec.import_roots)),
        tuple(str(arg).replace("{seed}", str(spec.seed)) for arg in config.args),
        spec.seed,
        journal=str(journal) if journal else None,
        artifacts=str(artifacts) if artifacts else None,
        evidence=str(evidence) if evidence else None,
    )
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(config.threads))
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if spec.device == "cpu" else {}
    return run_watched(request, {**os.environ, **threads, **hidden, "PYTHONUNBUFFERED": "1"})
