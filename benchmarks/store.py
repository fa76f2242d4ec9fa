"""Reading a store of 2,000 runs, 40 of them 20,000 steps long."""

import io
import os
import shutil
import sqlite3
import uuid
from collections.abc import Iterator
from contextlib import closing, redirect_stdout
from pathlib import Path
from unittest import mock

from harness.cli.main import main
from harness.store.client import load_mlflow
from harness.store.location import Location
from harness.store.model import Run
from harness.store.reader import Reader

from .measuring import ENVIRONMENT, HARNESS, Ratio, fresh_project, in_turns, run, seconds

_ENTRY = Path(__file__).parents[1] / "app" / "entry.py"
_LONG = "long"


def reading() -> Iterator[Ratio]:
    with fresh_project(), mock.patch.dict(os.environ, ENVIRONMENT, clear=True):
        _fill()
        mlflow = load_mlflow()
        mlflow.set_tracking_uri(Location.current().uri)
        assert len(mlflow.search_runs(experiment_names=["small"])) == 2000

        def report() -> None:
            with redirect_stdout(io.StringIO()):
                assert main(["report"]) == 0

        report()
        ours, search = in_turns(
            3,
            lambda: seconds(report),
            lambda: seconds(lambda: mlflow.search_runs(experiment_names=["small"])),
        )
        against = "one full `search_runs`"
        yield Ratio("`report` on 2,000 runs", against, ours, search, as_speedup=True)
        yield Ratio("The dashboard's slowest change of view", against, _slowest_view(), search)


def _slowest_view() -> float:
    """The server's time for each view, none of which has been shown before."""
    from streamlit.testing.v1 import AppTest

    app = AppTest.from_file(str(_ENTRY), default_timeout=120).run()
    taken = []
    for page, settings, seed in [
        ("compare", "pool0", 0),
        ("compare", _LONG, 0),
        ("run", _LONG, 7),
        ("run", _LONG, 8),
        ("compare", "pool1", 0),
        ("overview", "pool1", 0),
    ]:
        app.query_params.update(page=page, settings=settings, seed=str(seed), variant="safe")
        taken.append(seconds(app.run))
        assert not app.exception
    return max(taken)


def _fill() -> None:
    """Make four real runs, and copy them under other seeds and settings."""
    run(
        *HARNESS,
        "scenario=small",
        "seed=0",
        "scenario.steps=100",
        "scenario.variants.naive.task.fail_at=50",
    )
    run(
        *HARNESS,
        "scenario=small",
        "seed=0",
        "scenario.steps=20000",
        "scenario.variants.naive.task.fail_at=19999",
    )
    originals = Reader(Location.current()).runs()
    pools = {_LONG: 20, **{f"pool{number}": 98 for number in range(10)}}
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        for original in originals:
            for settings, seeds in pools.items():
                for seed in range(seeds if (original.steps > 100) == (settings == _LONG) else 0):
                    _copy(database, original, settings, seed)
            query = "UPDATE runs SET lifecycle_stage = 'deleted' WHERE run_uuid = ?"
            database.execute(query, [original.id])


def _copy(database: sqlite3.Connection, original: Run, settings: str, seed: int) -> None:
    copy = uuid.uuid4().hex
    uri = original.artifact_uri.replace(original.id, copy)
    for table in ("runs", "tags", "params", "latest_metrics", "metrics"):
        columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
        values = ", ".join({"run_uuid": ":copy", "artifact_uri": ":uri"}.get(c, c) for c in columns)
        database.execute(
            f"INSERT INTO {table} SELECT {values} FROM {table} WHERE run_uuid = :original",
            {"copy": copy, "uri": uri, "original": original.id},
        )
    for table, key, value in [("tags", "settings", settings), ("params", "seed", seed)]:
        query = f"UPDATE {table} SET value = ? WHERE run_uuid = ? AND key = ?"
        database.execute(query, [str(value), copy, key])
    shutil.copytree(original.artifact_uri, uri)
