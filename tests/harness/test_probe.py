from pathlib import Path

import pytest

from harness.probing.probe import run_probe
from tests.support import planned


def non_finite(name, variant, quantity, *words, case=None):
    (spec,) = planned(f"scenario={name}", "seed=0", f"variant={variant}", *words)
    config = {**spec.config, "variants": {v: spec.config["variants"][v] for v in (variant, "safe")}}
    traces = run_probe(name, config).traces
    assert not any(t.regions for t in traces if t.variant == "safe")
    return [
        (round(region.low, 2), round(region.high, 2))
        for trace in traces
        if (trace.variant, trace.precision) == (variant, "fp32") and case in (None, trace.case)
        for region in trace.regions
        if (region.quantity, region.problem) == (quantity, "non-finite")
    ]


def test_finds_where_nber_breaks():
    assert non_finite("nber_loss", "naive", "gradient") == [(-200, -88.72), (16.64, 200)]


def test_finds_that_the_thread_fix_breaks_at_half_weight():
    assert non_finite("nber_loss", "thread_fix", "gradient") == []
    found = non_finite("nber_loss", "thread_fix", "gradient", "scenario.task.weight=0.5")
    assert found == [(-200, -17.33), (16.64, 200)]


def test_finds_where_tanh_saturates():
    assert non_finite("gaussian_policy", "naive", "value") == [(-30, -9.01), (9.01, 30)]


def test_probes_a_users_own_op(folder, cli):
    cli("probe", "toy").refused("declares no probe")
    with Path("scenario/toy.yaml").open("a") as file:
        file.write("probe: {op: root, range: [0, 4], reference: naive}")
    said = cli.ok("probe", "toy").out
    assert "naive  fp32  gradient non-finite at 0" in said
    assert "safe   fp32  gradient inaccurate from" in said
    assert "gradient unchecked at 0" in said.partition("safe")[2]


@pytest.mark.parametrize(
    ("override", "phrase"),
    [
        ("op=los", "Did you mean 'loss'"),
        ("range=[2,1]", "LOW below HIGH"),
        ("cases=null", "raised"),
    ],
)
def test_a_bad_declaration(cli, override, phrase):
    cli("probe", "nber_loss", f"scenario.probe.{override}").refused(phrase)
