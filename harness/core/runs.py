"""What a run is asked to do, and how it ended."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from .diagnosis import Diagnosis

Config = dict[str, Any]
Outcome = Literal["nonfinite", "stalled", "healthy", "error", "interrupted"]

# The outcomes that say something about the scenario. A run with another one is retried.
COUNTED = ("nonfinite", "stalled", "healthy")
NAIVE, SAFE = "naive", "safe"


@dataclass(frozen=True)
class RunSpec:
    """Everything that it takes to perform a run, now or later."""

    scenario: str
    variant: str
    seed: int
    settings: str  # the fingerprint shared by runs that may be pooled
    source: str  # a digest of the scenario's code, which is part of that fingerprint
    config: Config  # the resolved scenario, with all its variants
    device: str
    file: str  # the scenario's YAML file
    import_roots: tuple[str, ...]  # config folders first, the working folder last
    command: str

    @property
    def key(self) -> tuple[str, str, str, int]:
        return self.scenario, self.settings, self.variant, self.seed

    @property
    def effective(self) -> Config:
        return apply_variant(self.config, self.variant)


@dataclass(frozen=True)
class RunResult:
    outcome: Outcome
    score: float | None = None
    diagnosis: Diagnosis | None = None
    cured: bool | None = None  # whether the failing step is finite with the safe variant
    skipped_steps: int = 0  # by loss scaling, or by a script's own NaN check
    reason: str = ""  # of an error
    loss_digest: str = ""  # equal for runs whose losses are, bit for bit
    provenance: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Sources:
    """The code that sets a variant apart, by its `_target_`."""

    sources: dict[str, str]


def apply_variant(config: Config, variant: str) -> Config:
    """Lay a variant over its scenario. Each argument that it names is added or replaced whole."""
    merged = {key: value for key, value in config.items() if key != "variants"}
    for key, value in config["variants"][variant].items():
        is_section = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = {**merged[key], **value} if is_section else value
    return merged


def targets(node: Any) -> Iterator[str]:
    """Every `_target_` in a config."""
    if isinstance(node, dict):
        if isinstance(node.get("_target_"), str):
            yield node["_target_"]
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from targets(item)


def judge_finite(score: float | None, min_score: float | None) -> Outcome:
    """The outcome of a run that stayed finite."""
    if score is None:
        return "healthy"
    too_low = min_score is not None and score < min_score
    return "stalled" if too_low or math.isnan(score) else "healthy"
