"""One run: its diagnosis, its gradients, its twin, and how to repeat it."""

import streamlit as st

from harness.core import artifacts
from harness.core.runs import NAIVE, SAFE
from harness.core.wording import counted
from harness.reports import charts as shared
from harness.reports.groups import Group
from harness.reports.html import commands, parts
from harness.store.model import RUNNING, Run

from .. import charts, selection, widgets
from ..live import Contents

_OUTPUT_BYTES = 20_000


def show(contents: Contents) -> None:
    columns = st.columns([3, 4, 2, 3])
    group = selection.group(contents.groups, columns)
    with columns[2]:
        variant = selection.choose("Variant", "variant", list(group.variants))
    runs = {str(run.seed): run for run in group.variants[variant]}
    first_failure = next((seed for seed, run in runs.items() if run.failed), None)
    with columns[3]:
        seed = selection.choose(
            "Seed", "seed", list(runs), first_failure, lambda seed: f"{seed}: {_fate(runs[seed])}"
        )
    run = runs[seed]

    diagnosis = contents.reader.diagnosis(run) if run.failed or run.warnings else None
    if diagnosis:
        st.html(parts().diagnosis_block(diagnosis))
    else:
        details = [run.origin, run.tags.get("reason")]
        st.html(parts().statement(f"Seed {seed}: {_fate(run)}", [d for d in details if d]))
    st.code("\n".join(commands(run)), language="bash", wrap_lines=True)
    _show_twin(contents, group, run)
    if run.outcome != RUNNING and (norms := contents.reader.layer_norms(run)) is not None:
        widgets.section(
            "Gradient norm by layer", "A cell that covers several steps shows the worst."
        )
        widgets.chart(charts.heat_map(norms))
    _show_record(contents, run)


def _fate(run: Run) -> str:
    if run.failed:
        return f"nonfinite at step {run.onset_step}"
    score = "" if run.score is None else f", score {run.score:.3g}"
    return f"{run.outcome}, {counted(run.steps, 'step')}{score}" + ", warned" * bool(run.warnings)


def _show_twin(contents: Contents, group: Group, run: Run) -> None:
    others = group.variants.get(NAIVE if run.variant == SAFE else SAFE, [])
    twins = [other for other in others if other.seed == run.seed]
    widgets.section("Beside its twin on the same seed" if twins else "Curves")
    for twin in twins:
        cure = {"true": "gets through", "false": "also fails"}.get(run.tags.get("cured", ""))
        trial = f" Given this run's weights and batch, it {cure} the failing step." if cure else ""
        with st.container(horizontal=True, vertical_alignment="center"):
            st.text(f"{twin.variant}: {_fate(twin)}.{trial}")
            st.button("Open the twin", on_click=selection.go_to_run, args=(twin,))
    for column, metric in zip(st.columns(2, gap="large"), ["grad_norm", "loss"], strict=True):
        with column:
            widgets.chart(
                shared.curves_chart([run, *twins], contents.curves, metric, group.colours)
            )


def _show_record(contents: Contents, run: Run) -> None:
    left, right = st.columns(2, gap="large")
    with left:
        widgets.section("Config")
        params = sorted(run.params.items(), key=lambda item: ("variants." in item[0], item[0]))
        widgets.table("config", [{"key": key, "value": value} for key, value in params])
    with right:
        widgets.section("Provenance")
        tags = sorted({**run.tags, "run id": run.id}.items())
        widgets.table("provenance", [{"key": key, "value": value} for key, value in tags])
    file = contents.reader.artifact(run, artifacts.OUTPUT) if run.outcome != RUNNING else None
    if file and (size := file.stat().st_size):
        with file.open("rb") as output, st.expander("Output", expanded=run.outcome == "error"):
            output.seek(max(0, size - _OUTPUT_BYTES))
            st.code(output.read().decode(errors="replace"), language=None)
