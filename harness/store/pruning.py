"""Freeing the files of runs that others have replaced. Their metrics and tags stay."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .client import explained
from .model import Run
from .reader import Reader


@dataclass(frozen=True)
class Freed:
    run: Run
    sizes: dict[str, int]  # in bytes, by name


def prune(reader: Reader) -> Iterator[Freed]:
    for run in reader.replaced():
        with explained(reader.location, "prune"):
            sizes = _free_artifacts(reader, run)
            # By its place in the workspace, so that no tag can point this at another folder.
            run_dir = reader.location.workspace / "runs" / run.tags.get("attempt", "")
            if run_dir.name.isalnum() and run_dir.parent == reader.location.workspace / "runs":
                sizes |= {"its run_dir": _remove(run_dir)} if run_dir.is_dir() else {}
        if sizes:
            yield Freed(run, sizes)


def _free_artifacts(reader: Reader, run: Run) -> dict[str, int]:
    if folder := reader.local_folder(run):
        is_its_own = folder.parent.name == run.id
        return {file.name: _remove(file) for file in sorted(folder.glob("*")) if is_its_own}
    repository = reader.repository(run)
    sizes = {file.path: file.file_size or 0 for file in repository.list_artifacts()}
    for name in sizes:
        repository.delete_artifacts(name)
    return sizes


def _remove(path: Path) -> int:
    size = sum(file.lstat().st_size for file in [path, *path.rglob("*")] if file.is_file())
    (shutil.rmtree if path.is_dir() else Path.unlink)(path)
    return size
