"""Where an op was called from, in the user's terms."""

import enum
import linecache
import sys
import sysconfig
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

from .. import internals
from ..files import ENGINE, is_installed
from ..watching.roster import Roster

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_PLUMBING = {"torch", "hydra", "omegaconf"}
_MACHINERY = ("overrides.py", "autograd/", "utils/", "_", "nn/modules/", "nn/utils/parametriz")
_SOURCE_LINES = 3


class Place(NamedTuple):
    path: str
    line: int
    python_module: str

    @property
    def file(self) -> str:
        """The path below its import root, which is the same on every machine."""
        depth = self.python_module.removeprefix("harness.").count(".") + 1
        depth += self.path.endswith("__init__.py")
        return "/".join(Path(self.path).parts[-depth:])

    def source(self) -> tuple[str, ...]:
        linecache.checkcache(self.path)
        lines = linecache.getlines(self.path)[: self.line]
        if len(lines) < self.line:
            return ()
        return tuple(line.rstrip() for line in lines[-_SOURCE_LINES:])

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Site(NamedTuple):
    op: str
    place: Place | None  # the innermost line of user code, which may be a library's
    caller: Place | None  # if it is a library's, the user's own line that led there
    module: str | None
    context: str | None  # "data", "optimizer", "recomputation" or "watching"

    def __str__(self) -> str:
        return self.op + (f" at {self.place}" if self.place else "")


class Role(enum.Enum):
    USER = enum.auto()
    LIBRARY = enum.auto()
    MODULE_CALL = enum.auto()
    AUTOGRAD_ENTRY = enum.auto()
    FUNCTION = enum.auto()  # a public torch function
    OPTIMIZER = enum.auto()
    DATA = enum.auto()
    RECOMPUTATION = enum.auto()
    WATCHING = enum.auto()
    PLUMBING = enum.auto()


def site_of(op: str, roster: Roster) -> Site:
    """Read the stack. In a backward pass, only the frames that the pass itself has entered count.

    If the user called a torch function that is written in Python, its name replaces `op`.
    """
    place = caller = module = context = None
    in_library, naming = False, True
    frame: FrameType | None = sys._getframe(1)
    while frame:
        role = role_of(frame.f_code)
        if role is Role.PLUMBING:
            pass
        elif role is Role.USER or role is Role.LIBRARY:
            if place is None:
                place, in_library, naming = _place(frame), role is Role.LIBRARY, False
            elif in_library and role is Role.USER:
                caller, in_library = _place(frame), False
        elif role is Role.MODULE_CALL:
            module, naming = module or roster.name_of(frame.f_locals["self"]), False
        elif role is Role.FUNCTION:
            op = frame.f_code.co_qualname.removeprefix("Tensor.") if naming else op
        elif role is Role.OPTIMIZER:
            if naming:  # else this is a closure that the optimizer evaluates
                op = f"{type(frame.f_locals['self']).__name__}.step"
                context, naming = "optimizer", False
        elif role is Role.AUTOGRAD_ENTRY:
            break
        else:
            context = context or role.name.lower()
        frame = frame.f_back
    return Site(op, place, caller, module, context)


@lru_cache(maxsize=8192)
def role_of(code: CodeType) -> Role:
    if code is internals.MODULE_CALL:
        return Role.MODULE_CALL
    if code is internals.ENGINE_ENTRY:
        return Role.AUTOGRAD_ENTRY
    path = Path(code.co_filename)
    if path.is_relative_to(ENGINE):
        return _role_in_harness(path.relative_to(ENGINE).as_posix())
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


def _role_in_harness(file: str) -> Role:
    if file.startswith(("models/", "losses/")):
        return Role.USER
    roles = {"watching/norms.py": Role.WATCHING, "training/batches.py": Role.DATA}
    return roles.get(file, Role.PLUMBING)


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


def _place(frame: FrameType) -> Place:
    return Place(frame.f_code.co_filename, frame.f_lineno, str(frame.f_globals.get("__name__")))
