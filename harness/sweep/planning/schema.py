"""The typed schema of the configuration, and the rules that types cannot express."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any, get_type_hints

from ...core.errors import unknown
from ...core.runs import Limits
from ...core.scenario import PLACEHOLDER, Config, Scenario, apply_variant

PRECISIONS = ("fp32", "bf16", "fp16")
DEVICES = ("auto", "cpu", "cuda")
MAX_STEPS = 10**9
MAX_WORKERS = 1024


@dataclass
class Sweep:
    scenario: Scenario = field(default_factory=Scenario)
    seed: Any = 0
    variant: Any = None
    device: str = "auto"
    workers: int | None = None
    force: bool = False
    time_limit: float | None = None
    max_snapshot_mb: float = Limits.snapshot_mb
    max_output_mb: float = Limits.output_mb


DEFAULTS: Config = asdict(Scenario())
COUNTS = [key for key, kind in get_type_hints(Scenario).items() if kind in (int, int | None)]
TASK_ONLY = ("task", "optimizer", "steps", "scheduler", "clip_grad_norm", "precision")
_SCRIPT_ONLY = ("args", "params", "env", "override_seed")
_OWN_PLACEHOLDERS = ("seed", "run_dir")


def sweep_problems(sweep: Any) -> Iterator[str]:
    # Hydra's `+` adds keys past the schema.
    for keys, known in [(sweep, [*asdict(Sweep()), "hydra"]), (sweep.scenario, [*DEFAULTS])]:
        yield from (unknown("key", key, known).rstrip(".") for key in keys if key not in known)
    if sweep.device not in DEVICES:
        yield (
            f"device must be one of {', '.join(DEVICES)}, not {sweep.device!r}. "
            "To choose GPUs, set CUDA_VISIBLE_DEVICES"
        )
    if sweep.workers is not None and not 1 <= sweep.workers <= MAX_WORKERS:
        yield f"workers must be at least 1 and at most {MAX_WORKERS}, not {sweep.workers}"
    if sweep.time_limit is not None and not sweep.time_limit > 0:
        yield f"time_limit must be above 0 seconds, not {sweep.time_limit}"
    for key in ("max_snapshot_mb", "max_output_mb"):
        if not sweep[key] >= 0:
            yield f"{key} must be 0 or more megabytes, not {sweep[key]}"


def scenario_problems(config: Scenario) -> Iterator[str]:
    """What is wrong with a scenario once a variant has been laid over it."""
    if not 1 <= config.threads <= MAX_WORKERS:
        yield f"threads must be at least 1 and at most {MAX_WORKERS}, not {config.threads}"
    if not 1 <= config.gpus <= MAX_WORKERS:
        yield (
            f"gpus must be at least 1 and at most {MAX_WORKERS}, not {config.gpus}. "
            "To use none, sweep with device=cpu"
        )
    if config.min_score is not None and math.isnan(config.min_score):
        yield "min_score must be a number, not nan"
    yield from (_script_problems if config.script or config.command else _task_problems)(config)


def unused_params(scenario: Config, as_written: str) -> Iterator[str]:
    """To sweep one would change nothing but the fingerprint."""
    variants = [apply_variant(scenario, name) for name in scenario["variants"]]
    words = [word for v in variants for word in (*v.command, *v.args, *v.env.values())]
    used = {name for word in words for name in PLACEHOLDER.findall(word)}
    for name in sorted({name for variant in variants for name in variant.params} - used):
        if f"params.{name}}}" not in as_written:  # as an interpolation
            yield f'nothing uses params.{name}. Put "{{{name}}}" in args or env'


def _script_problems(config: Scenario) -> Iterator[str]:
    yield from (not_for_scripts(key) for key in TASK_ONLY if getattr(config, key) != DEFAULTS[key])
    if config.script and config.command:
        yield "give script or command, not both"
    for name, value in config.params.items():
        if name in _OWN_PLACEHOLDERS or not PLACEHOLDER.fullmatch(f"{{{name}}}"):
            yield f"params.{name} needs another name, of letters, digits and '_'"
        if not isinstance(value, str | int | float):
            yield f"params.{name} must be a number, a boolean or text"
    for name, value in config.env.items():
        if not name or "=" in name or "\0" in name + value:
            yield f"env has {name!r}, which cannot be set as a variable"


def _task_problems(config: Scenario) -> Iterator[str]:
    for key in ("task", "optimizer", "steps"):
        if getattr(config, key) in (None, {}):
            yield f"{key} is missing. A scenario needs task, optimizer and steps, or else a script"
    for key in ("task", "optimizer", "scheduler"):
        if (node := getattr(config, key)) and not isinstance(node.get("_target_"), str):
            yield f"{key} needs a _target_ that names its class, as in my_module.MyClass"
    for key in _SCRIPT_ONLY:
        if getattr(config, key):
            yield f"{key} is for a script, and this scenario has none"
    if config.gpus > 1:
        yield "gpus is for a script or command that starts its own ranks. A task trains on one GPU"
    if config.steps is not None and not 1 <= config.steps <= MAX_STEPS:
        yield f"steps must be at least 1 and at most {MAX_STEPS:,}, not {config.steps}"
    if config.precision not in PRECISIONS:
        yield f"precision must be one of {', '.join(PRECISIONS)}, not {config.precision!r}"
    if config.clip_grad_norm is not None and not config.clip_grad_norm > 0:
        yield f"clip_grad_norm must be above 0, not {config.clip_grad_norm}"


def not_for_scripts(key: str) -> str:
    return (
        f"{key} has no effect on a script, which trains by itself. "
        'Give the file params: {lr: 0.1} and args: [--lr, "{lr}"], and sweep '
        "scenario.params.lr=0.1,0.2"
    )
