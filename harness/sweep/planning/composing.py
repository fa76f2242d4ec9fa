"""Composing one configuration with Hydra, and putting its errors into plain words."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ...core.errors import UsageError, unknown
from ...core.scenario import Config, Scenario, apply_variant
from . import schema
from .catalog import BUILT_IN, Catalog
from .patches import with_diffs
from .yaml_files import read_with_bases

_EXTRAS = {"slurm": "slurm", "submitit": "slurm", "ray": "ray"}
_ONLY_VARIANT = "default"
_catalog: ContextVar[Catalog] = ContextVar("catalog")  # of the session, which is global in Hydra


@contextmanager
def hydra_session(catalog: Catalog) -> Iterator[None]:
    """Start Hydra, with the user's scenario files beside the built-in ones."""
    ConfigStore.instance().store(name="_schema", node=schema.Sweep)
    _catalog.set(catalog)
    with hydra.initialize_config_module("harness.conf", version_base="1.3"):
        yield


def compose(file: Path, overrides: Sequence[str]) -> DictConfig:
    """The whole configuration, for overrides that name the scenario in `file`."""
    _register(file, _catalog.get())
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Defaults list is missing `_self_`")
            config = hydra.compose("config", list(overrides), return_hydra_config=True)
    except Exception as error:  # OmegaConf also raises built-in kinds for an override that misfits
        raise UsageError(_explain(error, file, overrides)) from error
    for problem in schema.sweep_problems(config):
        raise UsageError(f"{problem}.")
    return config


def resolve(config: DictConfig, file: Path, seed: int) -> Config:
    """The scenario as plain data, checked under each of its variants."""
    config.seed = seed
    try:
        scenario: Any = OmegaConf.to_container(config.scenario, resolve=True, throw_on_missing=True)
        variants = scenario["variants"] or {_ONLY_VARIANT: {}}
        scenario["variants"] = {name: _typed(changes or {}) for name, changes in variants.items()}
    except OmegaConfBaseException as error:
        raise UsageError(f"{file}: {_one_line(error)}") from error
    for variant in scenario["variants"]:
        for problem in schema.scenario_problems(apply_variant(scenario, variant)):
            raise UsageError(f"{file}: {problem}.")
    for problem in schema.unused_params(scenario, str(OmegaConf.to_container(config.scenario))):
        raise UsageError(f"{file}: {problem}.")
    return with_diffs(dict(scenario), file, _catalog.get().import_roots)


def _register(chosen: Path, catalog: Catalog) -> None:
    """Give Hydra a user's file and those that it extends. No other is read, so none can hinder."""
    for file, config in read_with_bases(chosen, catalog).items():
        if file.parent != BUILT_IN:
            ConfigStore.instance().store(group="scenario", name=file.stem, node=config)


def _typed(changes: Config) -> Config:
    """A variant's own keys, checked and converted as the scenario's are."""
    merged = OmegaConf.merge(OmegaConf.structured(Scenario), OmegaConf.create(changes))
    checked: Any = OmegaConf.to_container(merged)
    return {key: checked[key] for key in changes}


def _explain(error: Exception, file: Path, overrides: Sequence[str]) -> str:
    if isinstance(error, MissingConfigException):
        missing = error.missing_cfg_file or ""
        if missing.startswith("hydra/launcher/"):
            name = missing.rpartition("/")[2]
            if extra := _EXTRAS.get(name.partition("_")[0]):
                return f"that launcher is not installed. Install nan-harness's `{extra}` extra."
            return unknown("launcher", name, error.options or [])
    for word in overrides:
        key = word.partition("=")[0]
        if problem := _in_absent_section(key, file):
            return problem
        if f"Could not override '{key}'" in str(error):
            return _unknown_key(key, file)
    inner = error.__cause__ or error.__context__
    cause = inner if isinstance(inner, OmegaConfBaseException) else error
    culprit = next((word for word in overrides if word in str(error)), file)
    return f"{culprit}: {_one_line(cause)}"


def _in_absent_section(key: str, file: Path) -> str | None:
    """What is wrong with a key below a section, such as optimizer, that the scenario lacks."""
    parts = key.lstrip("+~").split(".")
    if len(parts) < 3 or parts[0] != "scenario":
        return None
    try:
        plain: Any = OmegaConf.to_container(hydra.compose("config", [f"scenario={file.stem}"]))
    except Exception:  # the file itself is at fault, and the caller says how
        return None
    scenario, section = plain["scenario"], parts[1]
    if scenario.get(section, {}) is not None:
        return None
    if section in schema.TASK_ONLY and {"script", "command"} & _set_keys(scenario):
        return f"{schema.not_for_scripts(key)}."
    return f"{key}: {file} has no {section}. Add one to the file first."


def _set_keys(scenario: Config) -> set[str]:
    parts = [scenario, *scenario["variants"].values()]
    return {key for part in parts for key, value in (part or {}).items() if value}


def _unknown_key(key: str, file: Path) -> str:
    plain = hydra.compose("config", [f"scenario={file.stem}"], return_hydra_config=True)
    known = [k for k in _keys(OmegaConf.to_container(plain)) if not k.startswith("hydra.")]
    if f"scenario.{key}" in known:
        return f"unknown key {key!r}. Did you mean 'scenario.{key}'?"
    message = unknown("key", key, [*known, "hydra.launcher.runs_per_gpu"], list_all=False)
    return message + (f" To add a new argument, write +{key}=..." if key.count(".") > 1 else "")


def _keys(node: Any, prefix: str = "") -> Iterator[str]:
    for key, value in node.items():
        yield f"{prefix}{key}"
        if isinstance(value, dict):
            yield from _keys(value, f"{prefix}{key}.")


def _one_line(error: BaseException) -> str:
    first = str(error).strip().partition("\n")[0]
    key = getattr(error, "full_key", None)
    return f"{first} (at {key})" if key else first
