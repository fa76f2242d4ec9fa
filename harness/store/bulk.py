"""Writing steps straight into an SQLite store, ten times as fast as MLflow's client does."""

import math
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from ..core.journal import Row
from . import keys
from .model import LARGEST
from .sql import BUSY_SECONDS

_INSERT = """
    INSERT OR IGNORE INTO metrics (run_uuid, key, timestamp, step, value, is_nan)
    VALUES (?, ?, ?, ?, ?, ?)
"""


def insert_steps(file: Path, run_id: str, rows: Sequence[Row], first_step: int) -> None:
    """Add to the metrics' history. Their latest values are left for the client to update."""
    points = (
        (run_id, key, milliseconds, step, *_as_stored(value))
        for key, value, milliseconds, step in keys.step_metrics(rows, first_step)
    )
    with closing(sqlite3.connect(file, timeout=BUSY_SECONDS)) as database, database:
        database.executemany(_INSERT, points)


def _as_stored(value: float) -> tuple[float, bool]:
    return (0.0, True) if math.isnan(value) else (max(-LARGEST, min(value, LARGEST)), False)
