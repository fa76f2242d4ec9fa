"""Small pieces that several pages use."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import altair as alt
import streamlit as st

from harness.reports.html import parts
from harness.reports.tables import to_csv


def chart(drawn: Any, **options: Any) -> None:
    """Like `st.altair_chart`, which spends half of a page's time validating the chart."""
    if drawn is None:
        st.caption("Nothing to draw yet.")
        return
    rows, drawn.data = drawn.data, alt.NamedData("rows")
    specification = {**drawn.to_dict(validate=False), "config": {}}
    specification["datasets"] = {**specification.get("datasets", {}), "rows": rows}
    st.vega_lite_chart(specification, width="stretch", **options)


def section(title: str, note: str = "") -> None:
    st.html(parts().statement(title, [note]))


def download(name: str, content: Callable[[], str], label: str = "Download CSV") -> None:
    st.download_button(label, content, f"{name}.csv", "text/csv", key=name, on_click="ignore")


def table(name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    st.dataframe(rows, hide_index=True)
    download(name, lambda: to_csv(list(rows[0]), rows))
