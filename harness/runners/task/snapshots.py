"""The state just before a step, as plain containers that load with `weights_only=True`."""

import copy
from dataclasses import fields, is_dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ...core.diagnosis import Diagnosis
from ...core.errors import FORMAT_VERSION, UsageError, check_format, describe
from ...core.journal import Step
from ...instrument.norms import is_finite
from .. import seeding as randomness
from .building import locate
from .trainer import Trainer

Snapshot = dict[str, Any]

_RECORD = "nan-harness record"  # the key of the class of a dataclass or named tuple
_PLAIN = (str, int, float, bool, type(None))


class Mismatch(Exception):
    """The snapshot's weights do not fit the task."""


def before_step(trainer: Trainer) -> Snapshot:
    """Take a snapshot between drawing a batch and training on it."""
    state = {**randomness.torch_state(trainer.device), **randomness.python_state()}
    return _snapshot(trainer, trainer.checker.steps, state, {})


def after_failure(trainer: Trainer, step: int) -> Snapshot | None:
    """Piece one together from a step that failed before its update, if enough of it is left."""
    if not all(map(is_finite, {**trainer.registry.buffers(), **trainer.kept_buffers}.values())):
        return None  # the step has spoilt a buffer that was too large to keep
    return _snapshot(trainer, step, trainer.random_state, trainer.kept_buffers)


def for_other_variant(snapshot: Snapshot, diagnosis: Diagnosis | None) -> Snapshot:
    """A fix for bad data may lie in the making of the batch, so have the variant draw it again."""
    return {**snapshot, "batch": None} if diagnosis and diagnosis.blames_data else snapshot


def restore(trainer: Trainer, snapshot: Snapshot) -> None:
    """Put a new trainer, perhaps of another variant, where the snapshot was taken."""
    if snapshot["batch"] is None:  # it was not kept, so draw it again
        for _ in range(snapshot["step"] + 1):
            trainer.draw()
    else:
        trainer.batch = _decoded(snapshot["batch"])
    _restore_tensors(trainer.task, snapshot["tensors"], trainer.device)
    optimizer = trainer.optimizer
    if snapshot["optimizer"] == type(optimizer).__name__:
        groups = optimizer.state_dict()["param_groups"]  # the variant's own settings
        state = copy.deepcopy(snapshot["optimizer_state"])
        optimizer.load_state_dict({"state": state, "param_groups": groups})
    for group, (rate, initial) in zip(optimizer.param_groups, snapshot["rates"], strict=False):
        if "lr" in group:  # where the schedule had got to, in proportion to the variant's own rate
            own = group.get("initial_lr", group["lr"])
            group["lr"] = rate if own == initial or not initial else own * rate / initial
    if snapshot["scaler"]:
        trainer.scaler.load_state_dict(snapshot["scaler"])
    checker = trainer.checker
    checker.steps, checker.updates = snapshot["step"], snapshot["updates"]
    checker.recent.extend(Step(*row) for row in snapshot["recent"])
    randomness.restore(snapshot["random"], trainer.device)


def save(snapshot: Snapshot, path: Path) -> None:
    torch.save(snapshot, path)


def load(path: Path) -> Snapshot:
    try:
        snapshot: Snapshot = torch.load(path, map_location="cpu", weights_only=True)
        version = snapshot["format_version"]
    except Exception as error:  # torch raises many kinds for a bad file
        raise UsageError(
            f"the artifact {path.name} is damaged ({describe(error)[:80]}). "
            "Repeat the run with force=true to store it again."
        ) from error
    check_format(version, path.name)
    return snapshot


def _snapshot(
    trainer: Trainer, step: int, random_state: dict[str, Any], buffers: dict[str, Tensor]
) -> Snapshot:
    tensors = {**_tensors(trainer.task), **buffers}
    return {
        "format_version": FORMAT_VERSION,
        "step": step,
        "updates": trainer.checker.updates,
        "recent": [row[:3] for row in trainer.checker.recent if row.step < step],
        "tensors": _encoded(tensors),
        "optimizer": type(trainer.optimizer).__name__,
        "optimizer_state": _if_storable(trainer.optimizer.state_dict()["state"]) or {},
        "rates": list(zip(trainer.rates(), trainer.initial_rates, strict=False)),
        "scaler": trainer.scaler.state_dict(),
        "random": random_state,
        "batch": _if_storable(trainer.batch),
    }


def _tensors(task: nn.Module) -> dict[str, Tensor]:
    return dict(chain(task.named_parameters(), task.named_buffers()))


def _restore_tensors(task: nn.Module, stored: dict[str, Tensor], device: torch.device) -> None:
    weights = dict(task.named_parameters())
    for name in weights.keys() - stored.keys():
        raise Mismatch(f"it has a parameter {name} that the stored step lacks")
    for name, tensor in stored.items():
        path, _, key = name.rpartition(".")
        value = tensor.to(device, copy=True)
        if name in weights:
            if nn.parameter.is_lazy(weights[name]) or weights[name].shape != value.shape:
                raise Mismatch(f"its parameter {name} has another shape than the stored one")
            weights[name].detach().copy_(value)
            continue
        try:
            setattr(task.get_submodule(path), key, value)
        except AttributeError:
            raise Mismatch(f"it has no {name}") from None


def _if_storable(value: Any) -> Any:
    try:
        return _encoded(value)
    except TypeError:
        return None


def _encoded(value: Any) -> Any:
    kind = type(value)
    if kind in (Tensor, nn.Parameter):
        return value.detach().to("cpu", copy=True)  # a view would bring its whole data set along
    if kind in _PLAIN:
        return value
    if kind in (list, tuple):
        return kind(map(_encoded, value))
    if kind is dict:
        return {_encoded(key): _encoded(item) for key, item in value.items()}
    names = (
        [f.name for f in fields(value)] if is_dataclass(value) else getattr(kind, "_fields", None)
    )
    if names is None or "<locals>" in kind.__qualname__:
        raise TypeError(f"cannot store a {kind.__name__}")
    parts = {name: _encoded(getattr(value, name)) for name in names}
    return {_RECORD: f"{kind.__module__}.{kind.__qualname__}", **parts}


def _decoded(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()  # the step may change its batch in place
    if isinstance(value, list | tuple):
        return type(value)(map(_decoded, value))
    if not isinstance(value, dict):
        return value
    parts = {key: _decoded(item) for key, item in value.items()}
    if _RECORD not in parts:
        return parts
    kind = locate(parts.pop(_RECORD))
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts.values())
    record = object.__new__(kind)
    for name, item in parts.items():
        object.__setattr__(record, name, item)
    return record
