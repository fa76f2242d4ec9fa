import os
from types import SimpleNamespace

import pytest

from harness.sweep.launching import devices, launcher
from harness.sweep.launching.workers import Worker


@pytest.mark.parametrize(
    ("visible", "count", "workers", "runs_per_gpu", "expected"),
    [
        (None, 2, None, 1, ["0", "1"]),
        ("3, 1", 2, None, 2, ["3", "1", "3", "1"]),
        ("GPU-a,GPU-b,-1", 2, 3, 1, ["GPU-a", "GPU-b", "GPU-a"]),
        (None, 8, 2, 4, ["0", "1"]),
    ],
)
def test_the_launcher_spreads_runs_over_visible_gpus(
    monkeypatch, visible, count, workers, runs_per_gpu, expected
):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(launcher, "call_in_subprocess", lambda _: count)
    given = []
    task = SimpleNamespace(
        specs=[SimpleNamespace(device="cuda")],
        run=lambda specs, slots: given.extend(slots) or specs,
    )
    launcher.PoolLauncher(runs_per_gpu, workers).launch(task)
    assert [slot.gpu for slot in given] == expected


def test_a_worker_sees_only_its_gpu():
    worker = Worker(devices.Slot("5"))
    assert worker.submit(os.getenv, "CUDA_VISIBLE_DEVICES").result() == "5"
    worker.kill()


def test_auto_prefers_gpus():
    cases = [("auto", 2), ("auto", 0), ("cpu", 2)]
    assert [devices.choose_device(*case) for case in cases] == ["cuda", "cpu", "cpu"]


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cpu_workers_follow_the_cores_that_the_process_may_use():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert len(devices.cpu_slots(None, threads=1)) == 1
    finally:
        os.sched_setaffinity(0, cores)
