"""The report as one self-contained page, and the parts of it that the dashboard shows too."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from ..core.diagnosis import Diagnosis
from ..core.diagnosis_text import headline, sections, warning_headline
from ..core.runs import SAFE
from ..store.model import Run
from ..store.reader import Reader
from . import charts
from .comparison import Comparison, comparisons
from .groups import Group
from .summary import Summary, summaries
from .tables import cells, remarks
from .versions import Across

_CHART_WIDTH = 480


@dataclass(frozen=True)
class _Section:
    group: Group
    rows: list[Summary]
    comparisons: list[Comparison]
    charts: dict[str, str]
    examples: list[tuple[Run, Diagnosis]]


def page(
    reader: Reader, groups: Sequence[Group], pair: tuple[str, str] | None, across: Across | None
) -> str:
    report = [_section(reader, group, pair) for group in groups]
    template = _templates().get_template("report.html.jinja")
    return template.render(report=report, across=across).lstrip()


def parts() -> Any:
    """The macros of parts.html.jinja. They escape all that they are given."""
    return _templates().get_template("parts.html.jinja").module


def commands(run: Run) -> list[str]:
    """How to repeat a run, and to replay its failure."""
    lines = [f"{run.tags['command']} --expect {run.settings}"] if "command" in run.tags else []
    if run.failed:
        lines.append(f"python -m harness replay {run.id}")
    if "cured" in run.tags:
        lines.append(f"python -m harness replay {run.id} --variant {SAFE}")
    return lines


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
    )
    helpers = [cells, commands, headline, remarks, sections, warning_headline]
    environment.globals.update({helper.__name__: helper for helper in helpers})
    return environment


def _section(reader: Reader, group: Group, pair: tuple[str, str] | None) -> _Section:
    rows = summaries([group])
    variants = [name for name in pair or group.variants if name in group.variants]
    runs, curves = charts.drawn_runs(group, variants), cache(reader.curves)
    drawn = {
        "Share of runs still finite": charts.survival_chart(group, variants, group.colours),
        "Gradient norms": charts.curves_chart(runs, curves, "grad_norm", group.colours),
        "Losses": charts.curves_chart(runs, curves, "loss", group.colours),
    }
    commonest = {row.origins[0].example for row in rows if row.origins}
    warned = {
        (r.variant, *r.warnings): r.id for r in group.runs[::-1] if r.warnings and not r.failed
    }
    examples = [run for run in group.runs if run.id in {*commonest, *warned.values()}]
    return _Section(
        group,
        rows,
        comparisons(group, pair),
        {title: _as_image(chart) for title, chart in drawn.items() if chart is not None},
        [(run, diagnosis) for run in examples if (diagnosis := reader.diagnosis(run))],
    )


def _as_image(chart: Any) -> str:
    import altair as alt
    import vl_convert

    with alt.data_transformers.disable_max_rows():
        specification = chart.properties(width=_CHART_WIDTH).to_dict()
    svg = vl_convert.vegalite_to_svg(specification, allowed_base_urls=[])
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
