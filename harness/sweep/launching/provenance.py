"""Which code and versions a sweep runs."""

import subprocess
from contextlib import suppress
from importlib import metadata

_PACKAGES = ("nan-harness", "torchvision", "hydra-core", "mlflow")


def sweep_provenance(folder: str) -> dict[str, str]:
    facts = {}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            facts[f"version.{package}"] = metadata.version(package)
    with suppress(OSError, subprocess.SubprocessError):  # no git, or no repository
        facts["git.commit"] = _git(folder, "rev-parse", "HEAD")
        changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
        facts["git.dirty"] = str(bool(changes)).lower()
    return facts


def _git(folder: str, *words: str) -> str:
    command = ["git", "--no-optional-locks", "-C", folder, *words]
    done = subprocess.run(command, capture_output=True, text=True, check=True, timeout=10)
    return done.stdout.strip()
