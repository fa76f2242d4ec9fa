"""The pages' logic, under Streamlit's AppTest."""

import json
import math

import pandas as pd
import pytest
from streamlit.testing.v1 import AppTest

from harness.app.charts import heat_map
from tests.support import ROOT, free_port, stored


def open_app(**query):
    app = AppTest.from_file(str(ROOT / "app/entry.py"), default_timeout=120)
    app.query_params.update(query)
    return ran(app)


def ran(app_or_widget):
    app = app_or_widget.run()
    assert not app.exception
    return app


def text_of(app):
    return " ".join(" ".join(element.proto.body.split()) for element in app.get("html"))


def click(app, label):
    return ran(next(button for button in app.button if button.label == label).click())


@pytest.fixture
def results(swept, monkeypatch):
    monkeypatch.chdir(swept)


def test_the_overview_agrees_with_report_and_leads_to_the_line(results, cli):
    latest = cli.report()["naive"]
    app = open_app()
    assert f"{latest['failed']} of 8" in text_of(app)
    assert "sqrt at toy.py:15 (backward)" in text_of(app)
    app = click(app, "Show the line at fault")
    assert 'class="guilty"> 15 return x.sqrt()' in text_of(app)
    assert any("python -m harness replay" in code.value for code in app.code)
    seed = app.selectbox("seed").value
    app = click(app, "Open the twin")
    assert (app.selectbox("variant").value, app.selectbox("seed").value) == ("safe", seed)


def test_compare_shows_the_verdict_every_chart_and_both_sources(results, cli):
    earliest = json.loads(cli.ok("report", "--json").out)[0]["settings"]
    said = cli.ok("report", "--compare", "safe", "naive").out
    app = open_app(page="compare", settings=earliest, a="safe", b="naive")
    assert next(line for line in said.splitlines() if "paired exact test" in line) in text_of(app)
    assert len(app.get("vega_lite_chart")) == 6
    assert app.selectbox("setting").options == ["scenario.optimizer.lr"]
    assert [code.value.split("(")[0] for code in app.code] == ["def floored_root", "def root"]


def test_the_selection_lives_in_the_url(results):
    app = open_app(page="run", variant="safe", seed="5", settings="no longer there")
    assert app.selectbox("seed").value == "5"
    app = ran(app.selectbox("seed").select("6"))
    assert app.query_params["seed"] in ("6", ["6"])


def test_every_run_has_a_page(results):
    runs = {run.outcome: run for run in stored()}
    assert runs.keys() == {"healthy", "nonfinite", "error"}
    for outcome, run in runs.items():
        app = open_app(page="run", settings=run.settings, variant=run.variant, seed=str(run.seed))
        expected = {
            "healthy": f"Seed {run.seed}: healthy, 30 steps",
            "nonfinite": f"Non-finite at step {run.onset_step}",
            "error": "TypeError",
        }
        assert expected[outcome] in text_of(app)
        assert any(f"seed={run.seed} " in code.value for code in app.code)
        assert not app.error


def test_a_missing_store_shows_the_command_and_is_not_created(folder):
    app = open_app(page="compare")
    assert "no store" in app.info[0].value
    assert app.code[0].value.startswith("python -m harness scenario=")
    assert not (folder / "mlflow.db").exists()


def test_an_empty_store(project):
    assert "no runs" in open_app().info[0].value


def test_an_unreachable_store(folder, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:s3cret@127.0.0.1:{free_port()}")
    shown = " ".join(text.value for text in open_app().text)
    assert "does not answer" in shown
    assert "s3cret" not in shown


def test_the_heat_map_keeps_the_worst_of_each_cell():
    norms = pd.DataFrame({"step": range(1000), "layer": "a", "grad_norm": 1.0})
    norms.loc[[3, 500, 999], "grad_norm"] = [1.797e308, math.inf, math.nan]
    cells = heat_map(norms).data
    assert cells["norm"].iloc[[0, 1, 50, 99]].tolist() == ["1.8e+308", "1", "inf", "NaN"]
    assert cells["size"].between(1, 10).all()
