"""Keeping MLflow from migrating a database unasked, as it does on opening an older one."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

from ..core.errors import StoreError
from .client import load_mlflow, tracking_uri
from .location import Location
from .sql import BUSY_SECONDS, SqlSource


def is_outdated(location: Location) -> bool:
    """Whether this MLflow would migrate the database. A newer one is refused."""
    from alembic.script import ScriptDirectory

    found = SqlSource(location).revision()
    if found is None:
        return False
    mlflow = load_mlflow()
    history = ScriptDirectory(str(Path(mlflow.__file__).with_name("store") / "db_migrations"))
    if found in history.get_heads():
        return False
    if found and found not in {script.revision for script in history.walk_revisions()}:
        raise StoreError(
            f"the store {location} was made or migrated by a newer MLflow than this one, "
            f"{mlflow.__version__}. Upgrade with `pip install --upgrade mlflow`."
        )
    return True


def refusal(location: Location) -> StoreError:
    return StoreError(
        f"the database {location} is of an older MLflow than this one, {load_mlflow().__version__}"
        ", and was left as it is: migrating it would lock out all who use the older one. Point "
        "MLFLOW_TRACKING_URI at its server, or install the same MLflow, or back it up and run "
        '`mlflow db upgrade "$MLFLOW_TRACKING_URI"`.'
    )


def migrate_file(location: Location, file: Path) -> None:
    backup = file.with_name(f"{file.name}.{time.strftime('%Y%m%d-%H%M%S')}.backup")
    draft = location.outbox / "draft.db"  # so that a torn copy never looks like a backup
    draft.unlink(missing_ok=True)
    with (
        closing(sqlite3.connect(file, timeout=BUSY_SECONDS)) as source,
        closing(sqlite3.connect(draft)) as copy,
    ):
        source.backup(copy)
    draft.rename(backup)
    print(
        f"Migrating {file} to MLflow {load_mlflow().__version__}, after which an older MLflow "
        f"cannot open it. It is kept as it was in {backup.name}.",
        file=sys.stderr,
    )
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade", tracking_uri(location)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise StoreError(
            f"`mlflow db upgrade` failed on {file}. To go back, rename {backup.name} to "
            f"{file.name}. It said: {done.stderr.strip()[-300:]}"
        )
