"""Scoring a trained task, with an eye on what its model gives."""

import math
import traceback

from ...core.diagnosis import RunWarning
from ...replay.loop import LoopDiagnoser
from ...replay.raised import is_due_to_nan
from .trainer import Trainer


def watched_score(trainer: Trainer) -> float | None:
    """The task's `score` is the user's own loop, so it is watched as a script's evaluation is."""
    if not hasattr(trainer.task, "score"):
        return None
    loop = LoopDiagnoser(trainer.registry, on_failure=lambda *_: None, how_to_trace=lambda _: "")
    loop.checker.steps = steps = trainer.checker.steps
    try:
        with loop.watching():
            score = trainer.score()
    except Exception as error:
        if not is_due_to_nan(error, trainer.score):
            raise
        traceback.print_exc()
        score = math.nan
    warning = loop.checker.damage.evaluation
    if warning is None and score is not None and not math.isfinite(score):
        warning = RunWarning("evaluation", max(steps - 1, 0), f"The task's score is {score}.")
    if warning:
        trainer.checker.damage.evaluated_badly(warning)
    return score
