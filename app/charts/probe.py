"""An op's value or gradient over its inputs."""

import math
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from harness.probing.model import Probe, Trace
from harness.reports.axis import LogAxis
from harness.reports.charts import tooltips, value_y

_LINEAR_UP_TO = 1e4
_MOST_TICKS = 7
_SHADES = {"inaccurate": ("#E69F00", 0.15), "non-finite": ("#D55E00", 0.3)}


def probe_chart(probe: Probe, trace: Trace, quantity: str, colour: str) -> Any:
    """One curve of one variant, shaded where it is non-finite and, faintly, where inaccurate."""
    values = np.array(trace.values if quantity == "value" else trace.gradients)
    if not len(values):
        return None
    axis, finite = LogAxis.fitting(values), np.isfinite(values)
    frame = pd.DataFrame(
        {
            "x": trace.inputs,
            "y": axis.position(values),
            quantity: [f"{value:.5g}" for value in values],
            "stretch": np.cumsum(np.r_[True, finite[1:] != finite[:-1]]),
        }
    )
    x = _input_axis(probe.input, trace.inputs[0], trace.inputs[-1])
    line = alt.Chart().mark_line(color=colour, strokeWidth=2)
    line = line.encode(x=x, y=value_y(axis, values, quantity), detail=alt.Detail("stretch:N"))
    bands = []
    for problem, (shade, opacity) in _SHADES.items():
        regions = [r for r in trace.regions if (r.quantity, r.problem) == (quantity, problem)]
        if regions:
            spans = pd.DataFrame({"x": r.low, "x2": r.high, problem: r.span} for r in regions)
            # The outline keeps a region that is a single point visible.
            band = alt.Chart(spans).mark_rect(
                color=shade, stroke=shade, strokeWidth=2, opacity=opacity
            )
            bands.append(band.encode(x=x, x2=alt.X2("x2:Q"), tooltip=tooltips(f"{problem}:N")))
    line = line.encode(tooltip=tooltips("x:Q", f"{quantity}:N"))
    return alt.layer(*bands, line, data=frame).properties(height=240)


def _input_axis(title: str, low: float, high: float) -> alt.X:
    x = alt.X("x:Q", title=title)
    if max(-low, high) <= _LINEAR_UP_TO:
        return x.scale(domain=[low, high], nice=False, zero=False).axis(format=".6~g", tickCount=8)
    top = int(math.log10(max(-low, high)))
    ticks = [sign * 10.0**d for d in range(0, top + 1, 1 + top // _MOST_TICKS) for sign in (-1, 1)]
    inside = [tick for tick in ticks if low <= tick <= high]
    return x.scale(type="symlog", domain=[low, high]).axis(values=inside, format="~g")
