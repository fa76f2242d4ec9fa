"""Shared stores: a real MLflow server, and the launchers that need one."""

import glob
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from harness.store.location import Location
from harness.store.outbox import waiting
from harness.sweep.launching.placement import device_for
from harness.sweep.planning.catalog import Catalog
from harness.sweep.planning.composing import hydra_session
from harness.sweep.planning.plan import plan
from tests.support import HARNESS, free_port, is_listening, losses, running, stored, wait_until

SWEEP = ["scenario=toy", "seed=0", "+scenario.task.blank=0.03"]
PASSWORD = "hunter2-secret"


@contextmanager
def mlflow_server(backend, artifacts, port):
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port]
    command += ["--backend-store-uri", backend, "--artifacts-destination", artifacts, "--workers=1"]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(command, env=environment, stdout=subprocess.DEVNULL) as server:
        wait_until(lambda: is_listening(port) or server.poll() is not None)
        assert server.poll() is None
        yield server


@contextmanager
def postgres():
    programs = sorted(glob.glob("/usr/lib/postgresql/*/bin")) or [
        os.path.dirname(shutil.which("initdb") or "")
    ]
    if not programs[-1]:
        pytest.skip("needs PostgreSQL")
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
    port = free_port()
    with tempfile.TemporaryDirectory() as data:
        if user:
            shutil.chown(data, "nobody")
        initdb = [f"{programs[-1]}/initdb", "-D", data, "-Uharness", "-Atrust", "-EUTF8", "-N"]
        subprocess.run(initdb, check=True, capture_output=True, cwd=data, **user)
        command = [f"{programs[-1]}/postgres", "-D", data, "-k", data, "-Fh127.0.0.1", "-p", port]
        with running(command, stdout=subprocess.DEVNULL, cwd=data, **user) as database:
            wait_until(lambda: is_listening(port))
            yield f"postgresql+psycopg2://harness:{PASSWORD}@127.0.0.1:{port}/postgres"
            database.send_signal(3)
            database.wait()


def test_a_server_on_postgres_with_artifacts_and_submitit(project, cli, monkeypatch, tmp_path):
    cli.ok(*SWEEP)
    expected, port = losses(), free_port()
    with postgres() as backend, mlflow_server(backend, tmp_path / "artifacts", port):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@127.0.0.1:{port}")
        done = cli.ok(*SWEEP, "hydra/launcher=submitit_local")
        assert "safe gets through 1 of 1 failing step of" in done.out
        assert losses() == expected
        failure = stored()[0]
        assert cli.diagnose("replay", failure.id)["origin"]["op"] == "sqrt"
        assert "0 runs to make" in cli.ok(*SWEEP).err
        cli.ok(*SWEEP, "force=true")
        assert f"run {failure.id[:12]}: " in cli.ok("prune").out
        assert not any(file.is_file() for file in tmp_path.rglob(f"{failure.id}/**/*"))
        assert not cli.gate("--variant", "safe")
        assert PASSWORD not in done.out + done.err + repr([(r.tags, r.params) for r in stored()])

        monkeypatch.setenv("MLFLOW_TRACKING_URI", backend)
        assert cli.report()["naive"]["failed"] == 1
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert any(file.suffix == ".pkl" for file in files)
    assert [file for file in files if PASSWORD.encode() in file.read_bytes()] == []


def test_results_wait_on_disk_while_the_server_is_down(project, cli, monkeypatch, tmp_path):
    monkeypatch.setattr("harness.store.uploader._RETRY_SECONDS", 0)
    port = free_port()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
    serve = f"sqlite:///{project}/mlflow.db", tmp_path / "artifacts", port
    sweep = "scenario=toy", "scenario.task._target_=toy.Troubled", "variant=safe", "seed=0..3"
    Path("trouble").write_text("hang")

    def crash(server):
        try:
            wait_until(lambda: Path("reached").exists() and len(stored()) >= 2)
        finally:
            os.killpg(server.pid, 9)
            Path("trouble").unlink()

    with mlflow_server(*serve) as server:
        saboteur = threading.Thread(target=crash, args=(server,))
        saboteur.start()
        done = cli(*sweep, "workers=1")
        saboteur.join()
    done.refused("wait in", "Repeat the command")
    assert len(waiting(Location.current().outbox)) >= 3
    with mlflow_server(*serve):
        assert "0 runs to make" in cli.ok(*sweep).err
        assert [(run.outcome, run.steps) for run in stored()] == [("healthy", 30)] * 4


def test_a_server_that_is_down_or_silent_at_the_start(folder, cli, monkeypatch):
    monkeypatch.setattr("harness.store.client._PROBE_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        for port in (free_port(), silent.getsockname()[1]):
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{PASSWORD}@127.0.0.1:{port}")
            for done in (cli(*SWEEP), cli("report")):
                done.refused("does not answer", f"***@127.0.0.1:{port}")
                assert PASSWORD not in done.err


def test_ray_gives_each_run_a_gpu(project, cli, tmp_path):
    """Ray calls outside addresses as it starts, so it gets a network with nothing but loopback."""
    pytest.importorskip("hydra_plugins.hydra_ray_launcher")
    isolated = ["unshare", "--map-root-user", "--net"]
    isolated += ["sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    with suppress(FileNotFoundError):
        can_isolate = subprocess.run([*isolated, "true"]).returncode == 0
    if not (shutil.which("unshare") and can_isolate):
        pytest.skip("needs a network namespace")
    cli.ok(*SWEEP)
    expected = losses()
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        **os.environ,
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    ray = {"address": "local", "_node_ip_address": "127.0.0.1", "num_gpus": 2, "num_cpus": 2}
    words = [f"++hydra.launcher.ray.init.{key}={value}" for key, value in ray.items()]
    command = [*isolated, *HARNESS, *SWEEP, "hydra/launcher=ray_gpu", "device=cpu", "force=true"]
    with running([*command, *words], env=environment) as sweep:
        said, _ = sweep.communicate(timeout=300)
    assert sweep.returncode == 0, said
    assert "is SQLite, which jobs on several machines cannot share" in said
    assert "safe gets through 1 of 1 failing step of" in said
    assert losses() == expected
    assert {run.tags["device.visible"] for run in stored()} == {"0", "1"}


@pytest.mark.parametrize("launcher", ["slurm", "ray_gpu"])
def test_the_cluster_configs_plan_for_gpus_though_this_machine_may_have_none(folder, launcher):
    catalog = Catalog.discover(None)
    with hydra_session(catalog):
        specs = plan([*SWEEP, f"hydra/launcher={launcher}"], catalog, device_for).specs
    assert {spec.device for spec in specs} == {"cuda"}
