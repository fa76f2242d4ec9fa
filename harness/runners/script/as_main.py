"""Running a script or a module as the interpreter would."""

import builtins
import io
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType

from ...core.errors import UsageError
from .protocol import Request


def run_as_main(request: Request) -> None:
    """Do as `python script args`, or `python -m module args`, does."""
    module = ModuleType("__main__")
    if request.is_module:
        sys.argv = ["-m", *request.args]
        sys.path.insert(0, os.getcwd())
        spec = _main_spec(request.script)
        path = sys.argv[0] = str(spec.origin)
        vars(module).update(__spec__=spec, __package__=spec.parent, __loader__=spec.loader)
    else:
        sys.argv = [request.script, *request.args]
        sys.path.insert(0, os.path.dirname(os.path.realpath(request.script)))
        path = os.path.abspath(request.script)
        module.__loader__ = SourceFileLoader("__main__", path)
    vars(module).update(__file__=path, __builtins__=builtins, __cached__=None)
    sys.modules["__main__"] = module
    with io.open_code(path) as file:  # which a patch stands in for
        source = file.read()
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))


def _main_spec(name: str) -> ModuleSpec:
    try:
        spec = (
            find_spec(name)
            if all(map(str.isidentifier, name.replace("-", "_").split(".")))
            else None
        )
    except ModuleNotFoundError as missing:
        if not f"{name}.".startswith(f"{missing.name}."):  # one of its packages failed to import
            raise
        spec = None
    if spec and spec.submodule_search_locations is not None:
        return _main_spec(f"{name}.__main__")
    if spec is None or not str(spec.origin).endswith(".py"):
        raise UsageError(
            f"there is no module {name} with Python source, in the working folder or installed. "
            "Name it as for `python -m`, as in pkg.train."
        )
    return spec
