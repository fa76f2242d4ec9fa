"""The dashboard on an MLflow server that goes down and comes back."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.app.driving import dashboard, follow, see, visit
from tests.harness.test_server import PASSWORD, mlflow_server
from tests.support import free_port


@pytest.mark.slow
def test_it_says_so_and_recovers_without_a_reload(
    folder, empty_database, cli, monkeypatch, tmp_path
):
    port, backend = free_port(), f"sqlite:///{shutil.copy(empty_database, tmp_path)}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@127.0.0.1:{port}")
    sweep = "scenario=toy", "+scenario.task.blank=0.05"
    with dashboard() as page:
        page.goto("/")
        see(page, "The store cannot be read")
        with mlflow_server(backend, tmp_path / "artifacts", port):
            see(page, "The store holds no runs yet")
            cli.ok(*sweep, "seed=0")
            see(page, "1 of 1")
            see(page, "0 of 1")

        see(page, "The store stopped answering. This view is from")
        see(page, "1 of 1")
        follow(page, "Show the line at fault")
        see(page, "This cannot be shown")
        assert "are missing" not in page.inner_text("body")
        assert PASSWORD not in page.content()

        with mlflow_server(backend, tmp_path / "artifacts", port):
            expect(page.locator(".guilty")).to_contain_text("return x.sqrt()")
            expect(page.get_by_test_id("stAlert")).to_have_count(0)
            visit(page)
            cli.ok(*sweep, "seed=0..1")
            see(page, "0 of 2")
