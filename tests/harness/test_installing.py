"""The package, installed outside the checkout."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

from tests.browser import browser_page
from tests.support import ROOT, free_port, is_listening, running, wait_until

ENVIRONMENT = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
NOT_SOURCE = ".*", "__pycache__", "*.egg-info", "build", "mlruns", "mlflow.db", "data"


def run(*command, **options):
    done = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def install(requirement, folder):
    """Return the files that it installs, by name."""
    options = "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"
    run(sys.executable, "-m", "pip", "install", *options, "--target", folder, requirement)
    files = (file for file in folder.rglob("*") if file.is_file() and "-info" not in str(file))
    return {file.relative_to(folder): file.read_bytes() for file in files}


def test_a_wheel_and_a_git_url_work_in_a_project_with_clashing_names(project, tmp_path):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(*NOT_SOURCE))
    commit = "git init && git add . && git -c user.name=a -c user.email=a@b commit -m a"
    run("sh", "-c", commit, cwd=copy)
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, copy)  # by the sdist
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (wheel,), (packages,) = tmp_path.glob("*.whl"), venv.glob("lib/*/site-packages")
    files = install(wheel, packages)
    assert install(f"git+{copy.as_uri()}", tmp_path / "from_git") == files
    assert {file.parts[0] for file in files} == {"harness"}
    shutil.rmtree(copy)
    # The dependencies come from this environment. A path in a .pth file does not activate the
    # .pth files there, so the editable install stays out of it.
    (packages / "dependencies.pth").write_text(site.getsitepackages()[0])

    for name in ("models/__init__.py", "losses.py", "app.py", "conf/__init__.py"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text("raise SystemExit('this file belongs to the project')")
    harness = venv / "bin" / "python", "-m", "harness"
    said = run(*harness, "scenario=protein_distance,toy", "seed=0", "scenario.steps=40")
    assert "sqrt at losses/distance.py:11" in said
    run(*harness, "new", "mine")

    port = free_port()
    with running([*harness, "dashboard", "--port", port], env=ENVIRONMENT), browser_page() as page:
        wait_until(lambda: is_listening(port))
        page.goto(f"http://127.0.0.1:{port}")
        page.get_by_text("sqrt at losses/distance.py:11").wait_for()
