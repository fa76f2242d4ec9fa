"""Making a store ready to be written to."""

import os
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from filelock import FileLock

from ..core.errors import StoreError
from .client import connect
from .location import Location


def creation_lock(location: Location) -> FileLock:
    """MLflow loses races to create a database or an experiment, so sweeps take turns."""
    location.outbox.mkdir(parents=True, exist_ok=True)
    return FileLock(location.outbox / "creation.lock")


def prepare_sqlite(location: Location, file: Path, go_ahead: Callable[[], object]) -> None:
    """Create the database if there is none, or check that it takes writes.

    `go_ahead` is called before a new database gets its name, and may raise to prevent that.
    """
    if not file.parent.is_dir():
        raise StoreError(
            f"the folder of the store {file} does not exist. Create it, or correct "
            "MLFLOW_TRACKING_URI."
        )
    with creation_lock(location):
        if file.exists() and file.stat().st_size:
            return _check_writable(file)
        # A kill during MLflow's migrations leaves a file that cannot be opened. So build it aside.
        draft = location.outbox / "draft.db"
        for leftover in draft.parent.glob(f"{draft.name}*"):
            leftover.unlink()
        try:
            connect(Location.of_file(draft))
            go_ahead()
            os.replace(draft, file)
        finally:
            with suppress(FileNotFoundError):
                draft.unlink()
    return None


def _check_writable(file: Path) -> None:
    with closing(sqlite3.connect(file, timeout=60, isolation_level=None)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        database.execute("BEGIN IMMEDIATE")
        database.execute(f"PRAGMA user_version = {version}")
        database.execute("ROLLBACK")
