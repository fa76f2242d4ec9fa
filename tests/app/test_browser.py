"""The dashboard and the HTML report in real Chromium."""

import shutil
import socket
from contextlib import contextmanager
from pathlib import Path

import psutil
from playwright.sync_api import expect

from tests.app.conftest import HOSTILE
from tests.browser import browser_page
from tests.support import HARNESS, free_port, is_listening, running, wait_until

expect.set_options(timeout=90_000)


@contextmanager
def dashboard():
    port = free_port()
    address = f"http://127.0.0.1:{port}"
    with running([*HARNESS, "dashboard", "--port", port]) as server, browser_page() as page:
        wait_until(lambda: is_listening(port))
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(address)
        yield page
        expect(page.get_by_test_id("stException")).to_have_count(0)
        assert [url for url in requested if not url.startswith((address, "data:", "blob:"))] == []
        connections = psutil.Process(server.pid).net_connections()
        assert {end.ip for c in connections for end in (c.laddr, c.raddr) if end} == {"127.0.0.1"}


def test_from_the_overview_to_the_line_at_fault_and_through_every_page(swept, monkeypatch):
    monkeypatch.chdir(swept)
    before = Path("mlflow.db").read_bytes()
    with dashboard() as page:
        expect(page.get_by_text(HOSTILE, exact=True)).to_be_visible()
        assert page.locator(".nh img").count() == 0
        assert "<style>" not in page.inner_text("body")
        page.get_by_role("button", name="Show the line at fault").click()
        expect(page.locator(".guilty")).to_contain_text("return x.sqrt()")
        expect(page.locator(".vega-embed svg.marks, .vega-embed canvas")).to_have_count(3)

        page.get_by_text("Compare", exact=True).click()
        expect(page.get_by_text("paired exact test")).to_be_visible()
        expect(page.locator(".vega-embed svg.marks, .vega-embed canvas")).to_have_count(6)
        expect(page.locator(".vega-embed").get_by_text("NaN", exact=True)).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="Runs as CSV").click()
        assert len(Path(download.value.path()).read_text().splitlines()) == 1 + 16
        page.locator('[aria-label*="outcome: healthy"][aria-label*="seed: 3"]').last.click()
        expect(page.get_by_text("Seed 3: healthy")).to_be_visible()
        page.reload()
        expect(page.get_by_text("Seed 3: healthy")).to_be_visible()

        page.get_by_text("Op", exact=True).click()
        expect(page.get_by_text("gradient non-finite at 0")).to_be_visible()
        expect(page.locator(".vega-embed svg.marks, .vega-embed canvas")).to_have_count(6)
    assert Path("mlflow.db").read_bytes() == before


def test_a_sweep_fills_in_live(folder, empty_database, cli):
    with dashboard() as page:
        expect(page.get_by_text("There is no store here yet")).to_be_visible()
        shutil.copy(empty_database, folder)
        for seeds, shown in [("0", "0 of 1"), ("0..2", "0 of 3")]:
            cli.ok("scenario=toy", "variant=safe", f"seed={seeds}")
            expect(page.get_by_text(shown)).to_be_visible()


def test_the_html_report_stands_alone(swept, monkeypatch, cli, tmp_path):
    monkeypatch.chdir(swept)
    file = tmp_path / "report.html"
    cli.ok("report", "--html", file)
    with browser_page(java_script_enabled=False) as page:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(file.as_uri())
        text = page.inner_text("body")
        sizes = [image.bounding_box()["height"] for image in page.locator("img").all()]
    for phrase in ["paired exact test", "return x.sqrt()", "python -m harness replay", HOSTILE]:
        assert phrase in text
    assert [size > 300 for size in sizes] == [True] * 6
    assert [url for url in requested if not url.startswith("data:")] == [file.as_uri()]


def test_a_port_in_use(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cli("dashboard", "--port", taken.getsockname()[1]).refused("in use", "--port")
