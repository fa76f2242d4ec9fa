"""The part that a stack frame plays in a call of torch."""

import enum
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import CodeType

from ..core.files import is_built_in_scenario, is_engine, is_installed
from . import internals

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_PLUMBING = {"torch", "hydra", "omegaconf"}
_MACHINERY = ("overrides.py", "autograd/", "utils/", "_", "nn/modules/", "nn/utils/parametriz")


class Role(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    MODULE_CALL = enum.auto()
    AUTOGRAD_ENTRY = enum.auto()
    FUNCTION = enum.auto()  # a public torch function
    OPTIMIZER = enum.auto()
    DATA = enum.auto()
    RECOMPUTATION = enum.auto()
    CHECKING = enum.auto()
    PLUMBING = enum.auto()


_declared: dict[str, Role] = {}


def declare_role(file: str, role: Role) -> None:
    """Give one of the engine's files a role. Without one, its frames are passed over."""
    _declared[file] = role


@lru_cache(maxsize=8192)
def role_of(code: CodeType) -> Role:
    if code is internals.MODULE_CALL:
        return Role.MODULE_CALL
    if code is internals.ENGINE_ENTRY:
        return Role.AUTOGRAD_ENTRY
    path = Path(code.co_filename)
    if is_built_in_scenario(code.co_filename):
        return Role.USER
    if is_engine(code.co_filename):
        return _declared.get(code.co_filename, Role.PLUMBING)
    for package in _PLUMBING & sys.modules.keys():
        root = Path(sys.modules[package].__path__[0])
        if path.is_relative_to(root):
            inside = path.relative_to(root).as_posix()
            return _role_in_torch(inside, code) if package == "torch" else Role.PLUMBING
    if is_installed(path):  # a tensor subclass only passes the user's call on
        return Role.PLUMBING if code.co_name == "__torch_function__" else Role.LIBRARY
    if path.is_relative_to(_STANDARD_LIBRARY) or code.co_filename.startswith("<frozen"):
        return Role.PLUMBING
    return Role.USER


def _role_in_torch(file: str, code: CodeType) -> Role:
    name = code.co_name
    if file.startswith("utils/data/"):
        return Role.DATA
    if file == "utils/checkpoint.py":
        return Role.RECOMPUTATION if name in ("recompute_fn", "backward") else Role.PLUMBING
    if file.startswith("optim/") and name == "step":
        return Role.OPTIMIZER
    is_public = not name.startswith(("_", "<")) and "<locals>" not in code.co_qualname
    return Role.FUNCTION if is_public and not file.startswith(_MACHINERY) else Role.PLUMBING
