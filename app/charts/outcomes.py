"""How runs ended: seed by seed, by score, and along a swept setting."""

import math
from collections.abc import Sequence
from typing import Any

import altair as alt
import pandas as pd

from harness.reports.charts import HEIGHT, by_variant, share_y, tooltips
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
    lines = list(dict.fromkeys(str(row["row"]) for row in rows))
    legend = alt.Legend(orient="top", title=None, symbolFillColor="#888")
    return (
        alt.Chart(pd.DataFrame(rows))
        .mark_point(filled=True, size=170, opacity=1, cursor="pointer")
        .encode(
            x=alt.X("column:O", title="place in the row" if wraps else "seed").axis(labelAngle=0),
            y=alt.Y("row:N", title=None, sort=lines).axis(labelOverlap=False),
            shape=alt.Shape("outcome:N", scale=shapes, legend=legend),
            color=by_variant(colours, variants).legend(None),
            tooltip=tooltips("variant:N", "seed:Q", "outcome:N", "onset:N"),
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
        tooltip=tooltips("variant:N", "seed:Q", alt.Tooltip("score:Q", format=".4~g")),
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
    base = alt.Chart().encode(
        x=alt.X("setting:N", sort=order, title=setting)
        .axis(labelAngle=0)
        .scale(paddingInner=0.8, paddingOuter=0.4),
        xOffset=alt.XOffset("variant:N", sort=variants),
        color=by_variant(colours, variants),
        tooltip=tooltips("setting:N", "variant:N", alt.Tooltip("rate:Q", format=".0%"), "runs:Q"),
    )
    intervals = base.mark_rule(strokeWidth=2).encode(
        y=share_y("low", "failure rate"), y2=alt.Y2("high:Q")
    )
    points = base.mark_circle(size=110, opacity=1).encode(y=share_y("rate", "failure rate"))
    return alt.layer(intervals, points, data=frame).properties(height=HEIGHT)


def _numerically(value: str) -> tuple[float, str]:
    try:
        return float(value), value
    except ValueError:
        return math.inf, value
