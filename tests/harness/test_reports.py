import csv
import io
import json
import math
import re

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from harness.reports import statistics
from harness.reports.axis import LogAxis, SymlogAxis, thinned
from harness.reports.comparison import compare
from harness.reports.console import print_report
from harness.reports.groups import grouped
from harness.reports.summary import summaries, survival
from harness.reports.tables import as_csv, as_json
from harness.store.model import standing
from tests.support import fake_run

seeded = settings(derandomize=True, database=None, deadline=None)


def sweep(naive_failures, seeds=20):
    naive = [
        fake_run("naive", seed, "nonfinite", onset_step=10 * seed)
        if seed < naive_failures
        else fake_run("naive", seed, score=0.5)
        for seed in range(seeds)
    ]
    return [*naive, *(fake_run("safe", seed, score=0.6 + seed % 2 / 10) for seed in range(seeds))]


def verdict(runs):
    comparison = compare(*grouped(runs), "naive", "safe")
    return " ".join([comparison.verdict, *comparison.caveats])


def test_small_samples_are_called_what_they_are():
    said = verdict(sweep(2))
    assert said.startswith("Inconclusive: naive failed on 2 of 20 seeds and safe on 0")
    assert "p = 0.5" in said
    assert "0 of 20 still allows a true failure rate of 16%" in said
    assert "about 78 seeds" in said
    assert "+0.15 (95% interval +0.124 to +0.176, 18 pairs)" in said


def test_a_clear_difference():
    assert verdict(sweep(6)).startswith("safe fails less often than naive: 0 against 6")


def test_only_seeds_that_both_have_ended_are_paired():
    runs = [
        *sweep(0, seeds=3)[1:],
        fake_run("naive", 0, "error"),
        fake_run("naive", 7, "nonfinite"),
    ]
    assert "0 of 2 seeds" in verdict(runs)


def test_the_suggested_number_of_seeds_has_the_promised_power():
    seeds = statistics.seeds_to_settle(5, 1, pairs=20)
    draws = np.random.default_rng(0).multinomial(seeds, [0.25, 0.05, 0.7], size=600)
    power = np.mean([statistics.mcnemar(int(a), int(b)) < 0.05 for a, b, _ in draws])
    assert 0.76 < power < 0.88


def test_json_has_the_promised_keys_and_null_for_the_unknown():
    runs = [*sweep(2), fake_run("odd", 0, "error"), fake_run("safe", 20, "stalled", score=math.nan)]
    naive, odd, safe = json.loads(as_json(summaries(grouped(runs))))
    expected = {"runs": 20, "failed": 2, "stalled": 0, "errors": 0, "failure_rate": 0.1}
    assert (
        naive.items()
        >= {**expected, "median_onset": 5, "scenario": "toy", "settings": "abc"}.items()
    )
    assert (naive["ci_low"], naive["ci_high"]) == pytest.approx((0.0279, 0.3010), abs=1e-4)
    assert [odd[key] for key in ("runs", "errors", "failure_rate", "ci_high")] == [0, 1, None, None]
    assert (safe["stalled"], safe["median_onset"]) == (1, None)


def test_users_text_stays_text(capsys):
    names = ["=cmd|'/c calc'!A0", '[bold red]x[/] :smile: a,"b"']
    runs = [fake_run(name) for name in names]
    rows = list(csv.DictReader(io.StringIO(as_csv(summaries(grouped(runs))))))
    assert [row["variant"] for row in rows] == ["'" + names[0], names[1]]
    print_report(grouped(runs))
    assert names[1] in capsys.readouterr().out


def test_a_result_stands_until_its_replacement_has_one():
    old, retry = fake_run(started=1), fake_run(outcome="running", started=2)
    new = fake_run(outcome="stalled", started=3)
    assert (standing([retry, old]), standing([new, old, retry])) == ([old], [new])


def test_a_label_names_the_settings_that_vary():
    runs = [
        fake_run(params={"scenario.lr": lr, "scenario.width": width}, tags={"settings": lr + width})
        for lr in "12"
        for width in "34"
    ]
    groups = grouped(runs)
    assert re.fullmatch(r"lr=1 width=3, 19\d\d-\d\d-\d\d \d\d:\d\d \[13\]", groups[0].label)


def test_kaplan_meier_censors_the_finite_runs():
    curve = statistics.kaplan_meier(onsets=[2, 10], censored=[5, 20])
    assert dict(zip(curve.steps, curve.share, strict=True)) == {
        0: 1,
        2: 0.75,
        5: 0.75,
        10: 0.375,
        20: 0.375,
    }
    assert survival(sweep(0)[20:]).low == pytest.approx([0.839, 0.839], abs=1e-3)


@seeded
@given(st.lists(st.integers(0, 9)), st.lists(st.integers(0, 9)))
def test_a_survival_band_holds_its_curve(onsets, censored):
    curve = statistics.kaplan_meier(onsets, censored or [] if onsets else [3])
    for low, share, high in zip(curve.low, curve.share, curve.high, strict=True):
        assert 0 <= low <= share <= high <= 1


def test_special_values_get_lanes_and_leave_the_scale_alone():
    ordinary = np.linspace(0.2, 5, 100)
    values = np.r_[ordinary, 0, 1.797e308, math.inf, math.nan]
    axis = LogAxis.fitting(values)
    assert axis == LogAxis.fitting(ordinary) == LogAxis(-1, 1)
    ticks = axis.ticks(values)
    assert [ticks[position] for position in axis.position(values[-4:])] == [
        "0",
        "higher",
        "inf",
        "NaN",
    ]


def test_a_curve_that_crosses_zero_does_not_swing_through_the_axis():
    noise = np.random.default_rng(0).normal(0, 0.01, 1000)
    loss = np.r_[np.linspace(1, -1, 1000) + noise, 1e-12, 1e30, math.nan]
    axis = SymlogAxis.fitting(loss)
    heights = axis.position(loss[:1001])
    assert np.abs(np.diff(heights[:1000])).max() < np.ptp(heights) / 10
    assert {"0", "higher", "NaN"} < set(axis.ticks(loss).values())


@pytest.mark.parametrize("kind", [LogAxis, SymlogAxis])
@seeded
@given(st.lists(st.floats(), min_size=1))
def test_positions_are_finite_and_keep_the_order(kind, numbers):
    values = np.sort(numbers)  # NaN last
    axis = kind.fitting(values)
    positions = axis.position(values)
    assert np.isfinite([*positions, *axis.ticks(values)]).all()
    assert (np.diff(positions) >= 0).all()


@seeded
@given(st.integers(1, 20_000), st.floats(0, 1), st.floats(0, 1), st.integers(40, 500))
@example(length=56, spike_at=1.0, dip_at=0.0, most=40)  # the spike shares a stretch with the NaN
def test_thinning_keeps_spikes_dips_and_the_onset(length, spike_at, dip_at, most):
    values = np.r_[np.ones(length), math.nan]
    values[int(dip_at * (length - 1))], values[int(spike_at * (length - 1))] = 0, 1e9
    kept = values[thinned(values, most)]
    assert len(kept) <= 1.5 * most
    assert (np.nanmax(kept), np.nanmin(kept)) == (1e9, np.nanmin(values))
    assert math.isnan(kept[-1])


def test_a_swept_setting_shows_though_a_variant_replaces_it():
    def run(variant, rate, settings):
        params = {"scenario.optimizer.lr": rate, "scenario.variants.safe.optimizer.lr": "0.5"}
        return fake_run(variant, params=params, tags={"settings": settings})

    runs = [run("naive", "0.1", "a"), run("naive", "0.2", "b"), run("safe", "0.5", "c")]
    assert [group.label.partition(",")[0] for group in grouped(runs)][:2] == [
        "optimizer.lr=0.1",
        "optimizer.lr=0.2",
    ]
    assert [group.differences for group in grouped(runs[1:])] == [{}, {}]
