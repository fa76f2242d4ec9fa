"""A scenario's op on its own, over its inputs and precisions. It needs no runs."""

import json
import subprocess
import sys
from pathlib import Path

import streamlit as st

from harness.core import records
from harness.core.errors import UsageError
from harness.probing.model import Probe, Trace
from harness.reports.html import parts
from harness.reports.palette import colours
from harness.sweep.planning.catalog import Catalog

from .. import charts, selection, widgets

_CACHE_SECONDS = 600


def show() -> None:
    config_dir = next((word for word in sys.argv[1:] if Path(word, "scenario").is_dir()), None)
    catalog = Catalog.discover(Path(config_dir) if config_dir else None)
    columns = st.columns([3, 3, 2])
    with columns[0]:
        scenario = selection.choose("Scenario", "scenario", list(catalog.files), "nber_loss")
    probe = _probe(scenario, config_dir, catalog.file_of(scenario).stat().st_mtime)
    with columns[1]:
        case = selection.choose("Case", "case", list(dict.fromkeys(t.case for t in probe.traces)))
    with columns[2]:
        precisions = list(dict.fromkeys(trace.precision for trace in probe.traces))
        precision = selection.choose("Precision", "precision", precisions)

    st.caption("Red shading is non-finite. Yellow is finite, but over 1% (bf16: 3%) off float64.")
    traces = [t for t in probe.traces if (t.case, t.precision) == (case, precision)]
    palette = colours(trace.variant for trace in traces)
    for trace in traces:
        _show_trace(probe, trace, palette[trace.variant])
    regions = [
        {"case": t.case, "variant": t.variant, "precision": t.precision, **vars(region)}
        for t in probe.traces
        for region in t.regions
    ]
    if regions:
        widgets.section("All regions")
        widgets.table("regions", regions)


def _show_trace(probe: Probe, trace: Trace, colour: str) -> None:
    with st.container(border=True):
        st.html(parts().statement(trace.variant, ["; ".join(trace.findings)]))
        for column, quantity in zip(st.columns(2, gap="large"), ["value", "gradient"], strict=True):
            with column:
                widgets.chart(charts.probe_chart(probe, trace, quantity, colour))


@st.cache_resource(ttl=_CACHE_SECONDS, show_spinner="Running the probe...")
def _probe(scenario: str, config_dir: str | None, modified: float) -> Probe:
    """In a process of its own, so that neither torch nor the user's code enters the server."""
    command = [sys.executable, "-m", "harness", "probe", "--curves"]
    command += ["--config-dir", config_dir] if config_dir else []
    done = subprocess.run([*command, "--", scenario], capture_output=True, text=True, check=False)
    if done.returncode:
        raise UsageError(done.stderr.strip().rpartition("error: ")[2])
    return records.revive(Probe, json.loads(done.stdout.splitlines()[-1]))
