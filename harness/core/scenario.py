"""A scenario's settings."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

# Keys and values as a scenario file has them. A variant has only those that it changes.
Config = dict[str, Any]


@dataclass  # not frozen, since OmegaConf would then refuse overrides
class Scenario:
    """All that shapes the computation."""

    description: str = ""
    task: dict[str, Any] | None = None
    optimizer: dict[str, Any] | None = None
    steps: int | None = None
    scheduler: dict[str, Any] | None = field(default_factory=dict)
    clip_grad_norm: float | None = None
    precision: str = "fp32"
    script: str | None = None
    args: list[str] = field(default_factory=list)
    min_score: float | None = None
    threads: int = 1  # results depend on it, so it is no matter of the machine or the workers
    variants: dict[str, Any] = field(default_factory=dict)
    probe: dict[str, Any] | None = None


def apply_variant(config: Config, variant: str) -> Scenario:
    """Lay a variant over its scenario. Each argument that it names is added or replaced whole."""
    merged = {key: value for key, value in config.items() if key != "variants"}
    for key, value in config["variants"][variant].items():
        is_section = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = {**merged[key], **value} if is_section else value
    return Scenario(**merged)


def targets(node: Any) -> Iterator[str]:
    """Every `_target_` in a config."""
    if isinstance(node, dict):
        if isinstance(node.get("_target_"), str):
            yield node["_target_"]
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from targets(item)
