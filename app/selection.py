"""Widgets whose value lives in the URL, so that a view can be shared."""

from collections.abc import Callable, Sequence

import streamlit as st

from harness.reports.groups import Group
from harness.store.model import Run


def page(names: Sequence[str]) -> str:
    chosen = _bind("page", names, names[0])
    st.segmented_control(
        "Page",
        names,
        format_func=str.capitalize,
        key="page",
        required=True,
        on_change=_store,
        args=("page",),
        label_visibility="collapsed",
    )
    return chosen


def choose(
    label: str,
    key: str,
    options: Sequence[str],
    default: str | None = None,
    describe: Callable[[str], str] = str,
) -> str:
    """A select box, which unlike other widgets shows its options as plain text."""
    chosen = _bind(key, options, options[0] if default is None else default)
    st.selectbox(label, options, format_func=describe, key=key, on_change=_store, args=(key,))
    return chosen


def group(groups: Sequence[Group], columns: Sequence[st.delta_generator.DeltaGenerator]) -> Group:
    """Choose a scenario and then its settings, the latest by default."""
    latest = max(groups, key=lambda group: group.requested)
    with columns[0]:
        scenarios = list(dict.fromkeys(group.scenario for group in groups))
        scenario = choose("Scenario", "scenario", scenarios, latest.scenario)
    own = {group.settings: group for group in reversed(groups) if group.scenario == scenario}
    with columns[1]:
        return own[choose("Settings", "settings", list(own), describe=lambda key: own[key].label)]


def go_to_group(group: Group) -> None:
    st.query_params.from_dict(
        {"page": "compare", "scenario": group.scenario, "settings": group.settings}
    )


def go_to_run(run: Run) -> None:
    place = {"scenario": run.scenario, "settings": run.settings, "variant": run.variant}
    st.query_params.from_dict({"page": "run", **place, "seed": str(run.seed)})


def _bind(key: str, options: Sequence[str], default: str) -> str:
    asked = st.query_params.get(key)
    chosen = asked if asked is not None and asked in options else default
    st.session_state[key] = chosen
    if asked != chosen:
        st.query_params[key] = chosen
    return chosen


def _store(key: str) -> None:
    st.query_params[key] = st.session_state[key]
    if key == "scenario":  # the other choices belonged to the one before
        st.query_params.from_dict({name: st.session_state[name] for name in ("page", "scenario")})
