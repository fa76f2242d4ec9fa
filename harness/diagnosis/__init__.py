"""What is known about a failure, as plain data that needs no torch to read."""

from .model import Diagnosis, Element, Growth, NonFiniteError, Origin, Peak
from .settling import settle

__all__ = ["Diagnosis", "Element", "Growth", "NonFiniteError", "Origin", "Peak", "settle"]
