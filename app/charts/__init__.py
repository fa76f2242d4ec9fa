"""The charts that only the dashboard has."""

from .layers import heat_map
from .probe import probe_chart
from .scores import scores_chart

__all__ = ["heat_map", "probe_chart", "scores_chart"]
