"""Real Chromium, kept off the network."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

_OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def browser_page(**options):
    with sync_playwright() as playwright:
        found = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
        program = next(filter(None, found), playwright.chromium.executable_path)
        if not Path(program).exists():
            pytest.skip("needs Chromium")
        with playwright.chromium.launch(executable_path=program, args=_OFFLINE) as browser:
            page = browser.new_page(**{"viewport": {"width": 1400, "height": 1000}, **options})
            page.set_default_timeout(90_000)
            yield page
