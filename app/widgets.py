"""Small pieces that several pages use."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import streamlit as st

from harness.reports.html import parts
from harness.reports.tables import to_csv


def chart(drawn: Any, **options: Any) -> None:
    if drawn is None:
        st.caption("Nothing to draw yet.")
    else:
        st.altair_chart(drawn, width="stretch", **options)


def section(title: str, note: str = "") -> None:
    st.html(parts().statement(title, [note]))


def download(name: str, content: Callable[[], str], label: str = "Download CSV") -> None:
    st.download_button(label, content, f"{name}.csv", "text/csv", key=name, on_click="ignore")


def table(name: str, rows: Sequence[Mapping[str, Any]]) -> None:
    st.dataframe(rows, hide_index=True)
    download(name, lambda: to_csv(list(rows[0]), rows))
