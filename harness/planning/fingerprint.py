"""The fingerprint of a scenario's settings: its config, its source and the device type."""

import ast
import hashlib
import json
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from ..errors import UsageError
from ..runs import Config
from .schema import DEFAULTS

_COSMETIC = ("description", "probe")
_OURS = ("harness.models", "harness.losses")


def fingerprint(config: Config, source: str, device: str) -> str:
    content = json.dumps([_canonical(_computational(config)), source, device])
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def source_digest(config: Config, roots: tuple[str, ...]) -> str:
    sections = [config, *config["variants"].values()]
    scripts = {find_script(part["script"], roots) for part in sections if part.get("script")}
    digests = _digests(set(targets(_computational(config))), scripts, roots)
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:12]


def targets(node: Any) -> Iterator[str]:
    if isinstance(node, dict):
        if isinstance(node.get("_target_"), str):
            yield node["_target_"]
        node = list(node.values())
    if isinstance(node, list):
        for item in node:
            yield from targets(item)


def find_script(script: str, roots: Sequence[str]) -> Path:
    for root in roots:
        if (path := Path(root, Path(script).expanduser())).is_file():
            return path
    raise UsageError(f"there is no script {script} in {' or '.join(roots)}. Correct its path.")


def _computational(config: Config) -> Config:
    # Defaults are left out, so that a new optional key leaves old fingerprints as they are.
    return {k: v for k, v in config.items() if k not in _COSMETIC and v != DEFAULTS[k]}


def _canonical(node: Any) -> Any:
    if isinstance(node, dict):
        return sorted([str(key), _canonical(value)] for key, value in node.items())
    if isinstance(node, float) and node.is_integer():
        return int(node)  # `weight=1` on the command line is the file's 1.0
    return [_canonical(item) for item in node] if isinstance(node, list) else node


def _digests(names: set[str], scripts: set[Path], roots: tuple[str, ...]) -> list[str]:
    """Hash the user's code that the targets and scripts import, without running any of it."""
    search = (*(str(script.parent) for script in scripts), *roots)
    # Installed libraries are not the scenario's source, unless a target lies in them.
    own_packages = {name.partition(".")[0] for name in names} - {"torch", "torchvision", "harness"}
    waiting = [(script, "") for script in scripts]
    waiting += [found for name in names for found in _files(name, search, own_packages)]
    digests: dict[Path, str] = {}
    while waiting:
        file, package = waiting.pop()
        if file not in digests:
            source = file.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n")
            digests[file] = hashlib.sha256(source).hexdigest()
            for name in _imports(source, package):
                waiting += _files(name, search, own_packages)
    return list(digests.values())


def _imports(source: bytes, package: str) -> Iterator[str]:
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except (SyntaxError, ValueError):
        return  # importing it will say more
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) * bool(
            package
        ):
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
        if not is_own and {"site-packages", "dist-packages"} & {*origin.parts}:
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
