"""The fingerprint of a scenario's settings: its config, its source and the device type."""

import hashlib
import json
from typing import Any

from ...core.files import find_script
from ...core.scenario import Config, targets
from .schema import DEFAULTS
from .sources import file_digests

_COSMETIC = ("description", "probe")


def fingerprint(config: Config, source: str, device: str) -> str:
    content = json.dumps([_canonical(_computational(config)), source, device])
    return hashlib.sha256(content.encode()).hexdigest()[:12]


def source_digest(config: Config, roots: tuple[str, ...]) -> str:
    sections = [config, *config["variants"].values()]
    scripts = {find_script(part["script"], roots) for part in sections if part.get("script")}
    digests = file_digests(set(targets(_computational(config))), scripts, roots)
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:12]


def _computational(config: Config) -> Config:
    # Defaults are left out, so that a new optional key leaves old fingerprints as they are.
    return {k: v for k, v in config.items() if k not in _COSMETIC and v != DEFAULTS[k]}


def _canonical(node: Any) -> Any:
    if isinstance(node, dict):
        return sorted([str(key), _canonical(value)] for key, value in node.items())
    if isinstance(node, float) and node.is_integer():
        return int(node)  # `weight=1` on the command line is the file's 1.0
    return [_canonical(item) for item in node] if isinstance(node, list) else node
