"""This package reads case files and gives their distinct cases. Nothing in it imports torch."""

from opgauge.cases.filters import Filters
from opgauge.cases.sources import Source, read_sources

__all__ = ["Filters", "Source", "read_sources"]
