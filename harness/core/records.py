"""Frozen dataclasses to and from JSON."""

import json
import os
import types
from dataclasses import asdict, fields, is_dataclass
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from .errors import FORMAT_VERSION, check_format

T = TypeVar("T")


def dumps(record: Any) -> str:
    return json.dumps({**asdict(record), "format_version": FORMAT_VERSION}, indent=2) + "\n"


def save(record: Any, path: Path) -> None:
    """Write the file whole or not at all."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
    draft.write_text(dumps(record), encoding="utf-8")
    draft.replace(path)


def load(kind: type[T], path: Path) -> T:
    """Read what `save` wrote. A damaged file raises ValueError."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        check_format(content["format_version"], path.name)
        record = revive(kind, content)
    except (KeyError, TypeError) as error:
        raise ValueError(f"a field is missing or malformed: {error}") from error
    return record


def revive(kind: type[T], value: Any) -> T:
    """Rebuild a record from its plain form. Fields that `kind` lacks are passed over."""
    return _revive(kind, value)


def _revive(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(kind, types.UnionType):
        return _revive(get_args(kind)[0], value)
    if (container := get_origin(kind)) in (tuple, list):
        return container(_revive(get_args(kind)[0], item) for item in value)
    if isinstance(kind, type) and is_dataclass(kind):
        hints = get_type_hints(kind)
        names = [field.name for field in fields(kind) if field.name in value]
        return kind(**{name: _revive(hints[name], value[name]) for name in names})
    return value
