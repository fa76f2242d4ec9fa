"""What differs on a GPU. Where the CPU can stand in for it, a test runs on both."""

import pytest

from tests.devices import needs_gpu
from tests.support import losses, stored


@needs_gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_cuda_sweep_repeats_and_is_diagnosed(project, cli, precision):
    sweep = (
        "scenario=toy",
        "seed=0..1",
        "+scenario.task.blank=0.9",
        f"scenario.precision={precision}",
    )
    cli.ok(*sweep)
    first = losses()
    cli.ok(*sweep, "force=true", "hydra.launcher.runs_per_gpu=2")
    assert losses() == first
    assert {(run.tags["device"], run.tags.get("origin.op")) for run in stored()} == {
        ("cuda", "sqrt"),
        ("cuda", None),
    }
