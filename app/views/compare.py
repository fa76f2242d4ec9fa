"""Two variants on the same seeds."""

from collections.abc import Sequence

import streamlit as st

from harness.reports import charts as shared
from harness.reports.comparison import compare
from harness.reports.groups import Group
from harness.reports.html import parts
from harness.reports.summary import Summary, summarise
from harness.reports.tables import as_csv, remarks, runs_as_csv
from harness.store.model import Run

from .. import charts, selection, widgets
from ..live import Contents


def show(contents: Contents) -> None:
    columns = st.columns([3, 4, 2, 2])
    group = selection.group(contents.groups, columns)
    names = list(group.variants)
    usual = group.usual_pairs[0] if len(names) > 1 else (names[0], names[0])
    with columns[2]:
        first = selection.choose("Variant", "a", names, usual[0])
    with columns[3]:
        second = selection.choose("Against", "b", names, usual[1])
    variants = list(dict.fromkeys([first, second]))
    rows = [summarise(group, name) for name in variants]
    runs = [run for name in variants for run in group.variants[name]]

    _show_verdict(group, rows, runs)
    _show_charts(contents, group, variants, runs)
    _show_swept_settings(contents.groups, group, variants)
    _show_sources(contents, group, variants)


def _show_verdict(group: Group, rows: Sequence[Summary], runs: Sequence[Run]) -> None:
    said = [line for row in rows for line in remarks(row)]
    if len(rows) == 2:
        comparison = compare(group, rows[0].variant, rows[1].variant)
        st.html(parts().statement(comparison.verdict, [*comparison.caveats, *said]))
    else:
        st.html(parts().statement("A verdict needs two variants on the same seeds.", said))
    st.html(parts().summary_table(rows, group.colours))
    with st.container(horizontal=True):
        if examples := [row.origins[0].example for row in rows if row.origins]:
            example = next(run for run in runs if run.id == examples[0])
            st.button(
                "Show the line at fault",
                type="primary",
                on_click=selection.go_to_run,
                args=(example,),
            )
        widgets.download("summary", lambda: as_csv(rows), "Summary as CSV")
        widgets.download("runs", lambda: runs_as_csv(runs), "Runs as CSV")


def _show_charts(
    contents: Contents, group: Group, variants: Sequence[str], runs: Sequence[Run]
) -> None:
    drawn, colours = shared.drawn_runs(group, variants), group.colours
    which = "every seed" if len(drawn) == len(runs) else f"the first {shared.MOST_CURVES} seeds"
    left, right = st.columns(2, gap="large")
    with left:
        widgets.section("When runs fail", "Kaplan-Meier, with 95% bands. Finite runs are censored.")
        widgets.chart(shared.survival_chart(group, variants, colours))
        widgets.section("Losses", f"A line for {which}; a cross marks its onset.")
        widgets.chart(shared.curves_chart(drawn, contents.curves, "loss", colours))
    with right:
        widgets.section("Gradient norms", f"A line for {which}; a cross marks its onset.")
        widgets.chart(shared.curves_chart(drawn, contents.curves, "grad_norm", colours))
        widgets.section("Scores", "Of the runs that stayed finite. The dashes mark min_score.")
        bar = runs[-1].params.get("scenario.min_score")
        widgets.chart(charts.scores_chart(runs, colours, float(bar) if bar else None))

    def open_picked() -> None:
        picked = {point["run"] for point in st.session_state["grid"]["selection"]["picked"]}
        for run in runs:
            if run.id in picked:
                selection.go_to_run(run)

    widgets.section("Seed by seed", "Click a mark to open its run.")
    widgets.chart(charts.outcome_grid(runs, colours), key="grid", on_select=open_picked)


def _show_swept_settings(groups: Sequence[Group], group: Group, variants: Sequence[str]) -> None:
    if not group.differences:
        return
    widgets.section("Failure rate by setting", "With all other settings as chosen above.")
    with st.columns(3)[0]:
        setting = selection.choose("Setting", "setting", list(group.differences))
    rows = [
        summarise(other, name)
        for other in group.along(setting, groups)
        for name in variants
        if name in other.variants
    ]
    widgets.chart(charts.rates_chart(rows, setting, group.colours))


def _show_sources(contents: Contents, group: Group, variants: Sequence[str]) -> None:
    widgets.section("What differs", "The code and settings that the runs were made with.")
    examples = [max(group.variants[name], key=lambda run: run.precedence) for name in variants]
    for column, run in zip(st.columns(len(examples), gap="large"), examples, strict=True):
        own = [
            f"{key} = {value}"
            for key, value in run.params.items()
            if key.startswith("scenario.") and any(e.params.get(key) != value for e in examples)
        ]
        column.html(parts().statement(run.variant, own))
        for source in contents.reader.sources(run).values() if run.is_counted else ():
            column.code(source, language="python", wrap_lines=True)
