"""Scripts that end without unwinding, or that train in a fork."""

from pathlib import Path

import pytest

TRAIN = """
import multiprocessing, os, sys, time, torch

def train(zero_at=None):
    weight = torch.ones(2, requires_grad=True)
    for step in range(4):
        (weight * (step != zero_at)).sqrt().sum().backward()
"""
FORKS = {
    "joined": "p = multiprocessing.Process(target=train, args=({},)); p.start(); p.join()",
    "pool": "with multiprocessing.Pool(2) as pool: pool.apply(train, ({},))",
    "bare": "if os.fork(): os.wait()\nelse: train({}); sys.exit()",
}


@pytest.fixture
def script(tmp_path, forked_scripts):
    def write(ending):
        Path(tmp_path, "train.py").write_text(TRAIN + ending)
        return tmp_path / "train.py"

    return write


def test_exiting_outright_is_a_crash_only_with_a_status(cli, script):
    assert not cli.diagnose("explain", script("train(); os._exit(0)"))["failed"]
    cli("explain", script("train(); os._exit(3)")).refused("after 4 finite steps", "exit(3)")


@pytest.mark.parametrize("fork", FORKS.values(), ids=FORKS)
def test_a_failure_in_a_fork_is_the_scripts(cli, script, fork):
    found = cli.diagnose("explain", script(f"{fork.format(2)}\ntrain()"))
    assert (found["step"], found["origin"]["op"], found["origin"]["line"]) == (2, "sqrt", 7)
    found = cli.diagnose("explain", script(f"{fork.format(None)}\ntrain(zero_at=3)"))
    assert found["step"] == 3


def test_training_in_a_pool_alone_counts_though_its_workers_are_killed(cli, script):
    assert not cli.diagnose("explain", script(FORKS["pool"].format(None)))["failed"]
