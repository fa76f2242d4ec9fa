"""Finding a scenario's source files, without running any of them."""

import ast
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path

from ...core.files import is_installed

_OURS = ("harness.models", "harness.losses")


def source_files(names: set[str], scripts: set[Path], roots: tuple[str, ...]) -> set[Path]:
    """The user's code that the targets and scripts import by name."""
    search = (*(str(script.parent) for script in scripts), *roots)
    # Installed libraries are not the scenario's source, unless a target lies in them.
    own_packages = {name.partition(".")[0] for name in names} - {"torch", "torchvision", "harness"}
    waiting = [(script, "") for script in scripts]
    waiting += [found for name in names for found in _files(name, search, own_packages)]
    files: set[Path] = set()
    while waiting:
        file, package = waiting.pop()
        if file not in files:
            files.add(file)
            for name in _imports(file.read_bytes(), package):
                waiting += _files(name, search, own_packages)
    return files


def _imports(source: bytes, package: str) -> Iterator[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return  # importing it will say more
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):  # a relative import that leaves its package
                base = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


def _files(name: str, search: Sequence[str], own_packages: set[str]) -> Iterator[tuple[Path, str]]:
    """The source files along a dotted name, each with its package."""
    top, *rest = name.split(".")
    if top in sys.stdlib_module_names or (top == "harness" and not name.startswith(_OURS)):
        return
    if not top.isidentifier() or top == "__main__":
        return
    spec: ModuleSpec | None = PathFinder.find_spec(top, list(search))
    if top == "harness" or spec is None or spec.origin is None:
        spec = _installed(top) or spec
    is_own = top == "harness" or top in own_packages
    dotted = top
    while spec:
        origin = Path(spec.origin or "")
        if not is_own and is_installed(origin):
            return
        folders = spec.submodule_search_locations
        if origin.suffix == ".py" and dotted != "harness":
            yield origin, dotted if folders else dotted.rpartition(".")[0]
        if not (rest and folders):
            return
        spec, dotted = PathFinder.find_spec(rest[0], list(folders)), f"{dotted}.{rest.pop(0)}"


def _installed(top: str) -> ModuleSpec | None:
    try:
        return find_spec(top)
    except ValueError:  # a module that was made at run time
        return None
