"""Run folders. docs/runs.md describes the format."""

from opgauge.store.database import RunWriter, read_results

__all__ = ["RunWriter", "read_results"]
