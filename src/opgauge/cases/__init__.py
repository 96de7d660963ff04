"""Case files in, distinct cases out. Nothing here imports torch."""

from opgauge.cases.filters import Filters
from opgauge.cases.sources import Source, read_sources

__all__ = ["Filters", "Source", "read_sources"]
