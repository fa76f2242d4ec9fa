"""Every scenario's latest settings: what fails, how often and when."""

from collections import Counter

import streamlit as st

from harness.reports.comparison import comparisons
from harness.reports.groups import Group
from harness.reports.html import parts
from harness.reports.summary import summaries
from harness.reports.tables import as_csv

from .. import selection, widgets
from ..live import Contents


def show(contents: Contents) -> None:
    latest = {group.scenario: group for group in contents.groups}
    counts = Counter(group.scenario for group in contents.groups)
    for number, group in enumerate(latest.values()):
        with st.container(border=True):
            _show_card(number, group, counts[group.scenario])
    widgets.download("summary", lambda: as_csv(summaries(contents.groups)))


def _show_card(number: int, group: Group, settings: int) -> None:
    rows = summaries([group])
    title, buttons = st.columns([3, 2], vertical_alignment="center")
    detail = group.label + (f", the latest of {settings} settings" if settings > 1 else "")
    title.html(parts().heading(group.scenario, detail))
    with buttons, st.container(horizontal=True, horizontal_alignment="right"):
        st.button("Compare", key=f"compare {number}", on_click=selection.go_to_group, args=(group,))
        if failing := next((row for row in rows if row.origins), None):
            runs = group.variants[failing.variant]
            example = next(run for run in runs if run.id == failing.origins[0].example)
            st.button(
                "Show the line at fault",
                key=f"line {number}",
                type="primary",
                on_click=selection.go_to_run,
                args=(example,),
            )
    st.html(parts().summary_table(rows, group.colours))
    for comparison in comparisons(group)[:1]:
        st.text(comparison.verdict)
