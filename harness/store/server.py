"""Reading a store through MLflow's server."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .client import as_run, check_reachable, connect
from .location import Location
from .model import Run, unclamped


class ServerSource:
    def __init__(self, location: Location) -> None:
        check_reachable(location)
        self._client = connect(location)

    def runs(self) -> list[Run]:
        experiments = [e.experiment_id for e in _pages(self._client.search_experiments)]
        if not experiments:
            return []
        found = _pages(self._client.search_runs, experiments, "tags.format_version != ''")
        return [as_run(entity) for entity in found]

    def history(self, run_id: str, key: str) -> dict[int, float]:
        return {m.step: unclamped(m.value) for m in self._client.get_metric_history(run_id, key)}

    def download(self, run: Run, name: str, folder: Path) -> Path | None:
        if name not in {file.path for file in self._client.list_artifacts(run.id)}:
            return None
        return Path(self._client.download_artifacts(run.id, name, str(folder)))


def _pages(search: Callable[..., Any], *args: Any) -> Iterator[Any]:
    token = None
    while True:
        page = search(*args, page_token=token)
        yield from page
        if not (token := page.token):
            return
