"""Run folders. docs/runs.md describes the format."""

from opgauge.store.database import RunWriter, read_cases, read_results, without_samples

__all__ = ["RunWriter", "read_cases", "read_results", "without_samples"]
