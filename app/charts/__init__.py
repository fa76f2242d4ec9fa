"""The charts that only the dashboard has."""

from .layers import heat_map
from .outcomes import outcome_grid, rates_chart, scores_chart
from .probe import probe_chart

__all__ = ["heat_map", "outcome_grid", "probe_chart", "rates_chart", "scores_chart"]
