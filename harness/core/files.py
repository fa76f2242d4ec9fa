"""Whose code a file holds, and where a script lies."""

import os
import shutil
import sys
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from .errors import UsageError

_PACKAGE = __name__.partition(".")[0]


def is_engine(file: str) -> bool:
    return Path(file).is_relative_to(_folder_of(_PACKAGE)) and not is_built_in_scenario(file)


def is_built_in_scenario(file: str) -> bool:
    """These install inside the package, but are traced as a user's code is."""
    return any(map(Path(file).is_relative_to, built_in_folders().values()))


def built_in_folders() -> dict[str, Path]:
    """Those of the built-in scenarios' code, by package."""
    return {name: _folder_of(name) for name in (f"{_PACKAGE}.models", f"{_PACKAGE}.losses")}


def import_root() -> Path:
    """The folder that this package is imported from."""
    return _folder_of(_PACKAGE).parent


def is_installed(file: str | Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def make_importable(roots: Sequence[str]) -> None:
    sys.path[:] = dict.fromkeys([*roots, *sys.path])


def find_script(script: str, roots: Sequence[str]) -> Path:
    for root in roots:
        if (path := Path(root, Path(script).expanduser())).is_file():
            return path
    raise UsageError(f"there is no script {script} in {' or '.join(roots)}. Correct its path.")


def find_command(name: str) -> str:
    """On PATH, or beside this Python, as `torchrun` is in an environment that is not activated."""
    path = os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)])
    if found := shutil.which(name, path=path):
        return found
    raise UsageError(
        f"there is no script {name}, and no such command on PATH. Give the path of a Python file, "
        "or a command that starts Python."
    )


@cache
def _folder_of(package: str) -> Path:
    spec = find_spec(package)
    assert spec and spec.origin
    return Path(spec.origin).parent
