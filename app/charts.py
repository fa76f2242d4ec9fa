"""The charts that only the dashboard has."""

import math
from collections.abc import Sequence
from typing import Any

import altair as alt
import numpy as np
import pandas as pd

from harness.probing.model import Probe, Trace
from harness.reports.axis import LogAxis
from harness.reports.charts import HEIGHT, by_variant, log_y
from harness.reports.palette import Colours
from harness.reports.summary import Summary
from harness.store.model import Run

_SEEDS_A_ROW = 50
_SHAPES = {
    "nonfinite": "M-1,-.7L-.7,-1L0,-.3L.7,-1L1,-.7L.3,0L1,.7L.7,1L0,.3L-.7,1L-1,.7L-.3,0Z",
    "stalled": "M-1,-.25H1V.25H-1Z",
    "healthy": "circle",
    "error": "triangle-up",
    "interrupted": "diamond",
    "running": "triangle-right",
}
_HEAT_COLUMNS, _HEAT_ROWS = 100, 48
_OFF_SCALE = {"0": "#999999", "inf": "#CC79A7", "NaN": "#D55E00"}


def outcome_grid(runs: Sequence[Run], colours: Colours) -> Any:
    """A mark for each seed and variant. Many seeds wrap into several rows."""
    variants = list(dict.fromkeys(run.variant for run in runs))
    seeds = sorted({run.seed for run in runs})
    places = {seed: divmod(index, _SEEDS_A_ROW) for index, seed in enumerate(seeds)}
    wraps = len(seeds) > _SEEDS_A_ROW
    rows = [
        {
            "run": run.id,
            "variant": run.variant,
            "seed": run.seed,
            "outcome": run.outcome,
            "onset": "-" if run.onset_step is None else str(run.onset_step),
            "column": places[run.seed][1] if wraps else run.seed,
            "row": run.variant + (f", from {seeds[places[run.seed][0] * _SEEDS_A_ROW]}" * wraps),
        }
        for run in sorted(runs, key=lambda run: (places[run.seed][0], variants.index(run.variant)))
    ]
    outcomes = [name for name in _SHAPES if any(run.outcome == name for run in runs)]
    shapes = alt.Scale(domain=outcomes, range=[_SHAPES[name] for name in outcomes])
    lines = list(dict.fromkeys(row["row"] for row in rows))
    legend = alt.Legend(orient="top", title=None, symbolFillColor="#888")
    return (
        alt.Chart(pd.DataFrame(rows))
        .mark_point(filled=True, size=170, opacity=1, cursor="pointer")
        .encode(
            x=alt.X("column:O", title="place in the row" if wraps else "seed").axis(labelAngle=0),
            y=alt.Y("row:N", title=None, sort=lines).axis(labelOverlap=False),
            shape=alt.Shape("outcome:N", scale=shapes, legend=legend),
            color=by_variant(colours, variants).legend(None),
            tooltip=["variant:N", "seed:Q", "outcome:N", "onset:N"],
        )
        .add_params(alt.selection_point(name="picked", fields=["run"]))
        .properties(height=110 + 26 * len(lines))
    )


def scores_chart(runs: Sequence[Run], colours: Colours, min_score: float | None) -> Any:
    rows = [
        {"variant": run.variant, "seed": run.seed, "score": run.score}
        for run in runs
        if run.score is not None and abs(run.score) < 1e300
    ]
    if not rows:
        return None
    variants = list(dict.fromkeys(run.variant for run in runs))
    x = alt.X("score:Q", scale=alt.Scale(zero=False, padding=16), axis=alt.Axis(tickCount=8))
    base = alt.Chart().encode(x=x)
    dots = base.mark_circle(size=70, opacity=0.65).encode(
        y=alt.Y(
            "variant:N",
            title=None,
            scale=alt.Scale(domain=variants, paddingInner=0.5, paddingOuter=0.25),
        ),
        yOffset=alt.YOffset("seed:O"),
        color=by_variant(colours, variants).legend(None),
        tooltip=["variant:N", "seed:Q", alt.Tooltip("score:Q", format=".4~g")],
    )
    layers = [dots]
    if min_score is not None:
        bar = base.transform_aggregate(n="count()").transform_calculate(score=repr(min_score))
        layers.append(bar.mark_rule(strokeDash=[4, 4], color="#888"))
    return alt.layer(*layers, data=pd.DataFrame(rows)).properties(height=HEIGHT)


def rates_chart(rows: Sequence[Summary], setting: str, colours: Colours) -> Any:
    """The failure rate at each value of a swept setting."""
    frame = pd.DataFrame(
        {
            "setting": row.differences[setting],
            "variant": row.variant,
            "rate": row.failure_rate,
            "low": row.ci_low,
            "high": row.ci_high,
            "runs": row.runs,
        }
        for row in rows
        if row.runs
    )
    if frame.empty:
        return None
    order = sorted(set(frame["setting"]), key=_numerically)
    variants = list(frame["variant"].unique())
    y: dict[str, Any] = {
        "title": "failure rate",
        "axis": {"format": "%"},
        "scale": {"domain": [0, 1]},
    }
    base = alt.Chart().encode(
        x=alt.X("setting:N", sort=order, title=setting)
        .axis(labelAngle=0)
        .scale(paddingInner=0.8, paddingOuter=0.4),
        xOffset=alt.XOffset("variant:N", sort=variants),
        color=by_variant(colours, variants),
        tooltip=["setting:N", "variant:N", alt.Tooltip("rate:Q", format=".0%"), "runs:Q"],
    )
    intervals = base.mark_rule(strokeWidth=2).encode(y=alt.Y("low:Q", **y), y2="high:Q")
    points = base.mark_circle(size=110, opacity=1).encode(y=alt.Y("rate:Q", **y))
    return alt.layer(intervals, points, data=frame).properties(height=HEIGHT)


def heat_map(norms: pd.DataFrame) -> Any:
    """Layers by steps. Where a cell covers several of either, it shows the worst."""
    if norms.empty:
        return None
    codes, layers = pd.factorize(norms["layer"])
    steps, end = norms["step"].to_numpy(), int(norms["step"].max()) + 1
    width, depth = math.ceil(end / _HEAT_COLUMNS), math.ceil(len(layers) / _HEAT_ROWS)
    worst = np.full((math.ceil(len(layers) / depth), math.ceil(end / width)), -1.0)
    with np.errstate(invalid="ignore"):  # `maximum` lets NaN win, which is the point
        np.maximum.at(worst, (codes // depth, steps // width), norms["grad_norm"].to_numpy())
    row, column = np.nonzero(worst != -1)
    values = worst[row, column]
    names = [f"{layer}{' ...' * (depth > 1)}" for layer in layers[::depth]]
    axis = LogAxis.fitting(values)
    frame = pd.DataFrame(
        {
            "layer": np.array(names)[row],
            "step": column * width,
            "until": np.minimum((column + 1) * width, end),
            "size": np.clip(np.nan_to_num(values), 10.0**axis.low, 10.0**axis.high),
            "norm": [f"{value:.3g}".replace("nan", "NaN") for value in values],
        }
    )
    off_scale = {name: colour for name, colour in _OFF_SCALE.items() if name in set(frame["norm"])}
    is_off_scale = alt.FieldOneOfPredicate(field="norm", oneOf=list(_OFF_SCALE))
    base = (
        alt.Chart()
        .mark_rect()
        .encode(
            x=alt.X("step:Q", title="step").scale(nice=False).axis(tickMinStep=1, format=",d"),
            x2="until:Q",
            y=alt.Y("layer:N", title=None)
            .scale(domain=names)
            .axis(labelLimit=320, labelOverlap=False),
            tooltip=["layer:N", "step:Q", "norm:N"],
        )
    )
    size = alt.Color("size:Q", title="norm").scale(type="log", scheme="viridis").legend(format="~g")
    layers_drawn = [base.encode(color=size)]
    if off_scale:
        scale = alt.Scale(domain=list(off_scale), range=list(off_scale.values()))
        marked = base.encode(color=alt.Color("norm:N", title=None, scale=scale))
        layers_drawn.append(marked.transform_filter(is_off_scale))
    chart = alt.layer(*layers_drawn, data=frame).resolve_scale(color="independent")
    return chart.properties(height=max(300, 80 + 17 * len(names)))


def probe_chart(probe: Probe, trace: Trace, quantity: str, colour: str) -> Any:
    """One curve of one variant, shaded where it is non-finite and, faintly, where inaccurate."""
    values = np.array(trace.values if quantity == "value" else trace.gradients)
    if not len(values):
        return None
    axis = LogAxis.fitting(values)
    frame = pd.DataFrame(
        {"x": trace.inputs, "y": axis.position(values), quantity: [f"{v:.5g}" for v in values]}
    )
    finite = np.isfinite(values)
    frame["stretch"] = np.cumsum(np.r_[True, finite[1:] != finite[:-1]])
    low, high = trace.inputs[0], trace.inputs[-1]
    x = alt.X("x:Q", title=probe.input).scale(domain=[low, high], nice=False, zero=False)
    x = x.axis(format="~g", tickCount=8)
    if max(-low, high) > 1e4:
        decades = range(
            0, int(math.log10(max(-low, high))) + 1, 1 + int(math.log10(high - low)) // 7
        )
        ticks = [
            sign * 10.0**d for d in decades for sign in (-1, 1) if low <= sign * 10.0**d <= high
        ]
        x = x.scale(type="symlog", domain=[low, high]).axis(values=ticks, format="~g")
    line = alt.Chart(frame).mark_line(color=colour, strokeWidth=2)
    layers = [
        line.encode(
            x=x,
            y=log_y(axis, values, quantity),
            detail="stretch:N",
            tooltip=["x:Q", f"{quantity}:N"],
        )
    ]
    for problem, shade, opacity in [
        ("inaccurate", "#E69F00", 0.15),
        ("non-finite", "#D55E00", 0.3),
    ]:
        regions = [r for r in trace.regions if (r.quantity, r.problem) == (quantity, problem)]
        if regions:
            spans = pd.DataFrame({"x": r.low, "x2": r.high, problem: r.span} for r in regions)
            # The outline keeps a region that is a single point visible.
            band = alt.Chart(spans).mark_rect(
                color=shade, stroke=shade, strokeWidth=2, opacity=opacity
            )
            layers.insert(0, band.encode(x=x, x2="x2:Q", tooltip=[f"{problem}:N"]))
    return alt.layer(*layers).properties(height=240)


def _numerically(value: str) -> tuple[float, str]:
    try:
        return float(value), value
    except ValueError:
        return math.inf, value
